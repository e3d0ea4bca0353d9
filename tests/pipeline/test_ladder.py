import pytest

from paring.pipeline.ladder import Ladder


def test_the_ladder_cuts_while_there_is_room_and_keeps_milder_rungs():
    class Student:
        cost = 1.0

        def copy(self):
            return self.cost

    student = Student()
    ladder = Ladder(student, lambda: 0.1 / student.cost, lambda: student.cost, aims=(0.5, 1.0))

    for height in (0.0, 0.0, 0.5, 1.0):
        for _ in range(20):
            student.cost *= max(0.8, ladder.keep(height, 0.0))
        ladder.add_rung()
    rungs = ladder.rungs
    assert [rung.strain for rung in rungs] == pytest.approx([0.5, 0.75, 1.0], rel=0.08)
    assert [rung.network for rung in rungs] == [rung.cost for rung in rungs]
