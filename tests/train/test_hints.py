import models
import pytest
import torch
from torch import nn
from torch.nn import functional

from paring.tasks import Classification
from paring.train.cache import TeacherBatch
from paring.train.hints import Hints, attention_map
from paring.train.teacher import Mix, Teacher


def convolutional(*strides):
    layers = [part for stride in strides for part in (nn.Conv2d(8, 8, 3, stride, 1), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    return models.captured(models.stirred(model), pictures())


def pictures():
    return {"input": torch.randn(3, 8, 24, 24)}


@pytest.mark.parametrize(("side", "resize"), [(3, lambda it: functional.avg_pool2d(it, 2)), (6, lambda it: it)])
def test_an_attention_map_is_the_normalised_energy_of_each_place(side, resize):
    features = torch.randn(2, 5, 6, 6)
    energy = resize(features.square().sum(1, keepdim=True)).flatten(1)
    torch.testing.assert_close(attention_map(features, (side, side)), energy / energy.norm(dim=1, keepdim=True))


def test_maps_of_other_sizes_are_matched_to_the_nearest_and_compared_at_the_smaller():
    teacher, student = convolutional(1, 1, 2, 2), convolutional(2, 3)
    hints = Hints(teacher, student, [pictures()])
    pairs = [(it.teacher[-1], it.student[-1], it.sizes) for it in hints._matches]
    assert pairs == [("2", "0", (12, 12)), ("4", "0", (12, 12)), ("6", "2", (4, 4))]


def test_the_loss_is_alpha_labels_and_the_rest_divergence_and_beta_hints():
    original, student, sample = convolutional(1, 2), convolutional(2), [pictures()]
    labels = {"rows": torch.tensor([0, 2]), "values": torch.tensor([1, 0])}

    def loss(alpha, beta, network=student):
        teacher = Teacher(original, Classification(("a", "b", "c")), sample, Mix(alpha, beta))
        teacher.attach(network)
        batch = teacher.label(sample[0])
        return float(
            teacher.loss(network, TeacherBatch(batch.inputs, batch.outputs, batch.hints, labels)).detach()
        ), teacher

    (divergence, teacher), (task, _), (hinted, _) = loss(0, 0), loss(1, 0), loss(0, 1)
    expected = functional.cross_entropy(student(**sample[0])[[0, 2]], labels["values"])
    assert task * teacher._blind_loss == pytest.approx(float(expected.detach()), rel=1e-4)
    assert hinted > divergence
    assert loss(0.3, 2)[0] == pytest.approx(0.3 * task + 0.7 * divergence + 2 * (hinted - divergence), rel=1e-4)
    assert loss(0, 1, original.copy())[0] < 0.05 * hinted


@pytest.mark.parametrize("online", [False, True])
def test_only_an_online_teacher_learns_and_only_from_the_labels(online):
    teacher = Teacher(convolutional(2), Classification(("a", "b", "c")), [pictures()], Mix(online=online))
    student, batch = convolutional(2), teacher.label(pictures())
    teacher.loss(student, batch).backward()
    assert all(it.grad is None for it in teacher.network.parameters())
    batch.labels.update(rows=torch.arange(3), values=torch.arange(3))
    teacher.loss(student, batch).backward()
    assert all((it.grad is not None) == online for it in teacher.network.parameters())


def test_a_narrower_and_shallower_text_student_is_matched_by_depth_through_fitted_readouts():
    teacher, student = models.captured(models.bert()), models.captured(models.bert(hidden_size=48, num_hidden_layers=1))
    sample = [models.batch(*range(6, 38)) for _ in range(4)]
    hints = Hints(teacher, student, sample)
    assert [(it.teacher[-1], it.student[-1]) for it in hints._matches] == [("0", "0"), ("3", "1")]
    assert [layer.readout.weight.shape for layer, _ in student.sublayers()] == [(96, 48)] * 2
