"""A backlog whose jobs and checks happen on workers."""

from tests.stories.test_backlogs import Night
from tests.workers.test_runs import ON_A_WORKER


def test_workers_build_a_chain_on_work_that_has_not_landed(project, cluster):
    cluster.two_workers()
    night = Night(project)
    night.configure(check=ON_A_WORKER)
    night.plans(i3=[1, 2])
    night.put(verdict_a="VERDICT: risk", verdict_b="VERDICT: risk", also_c=ON_A_WORKER)
    night.give("a b c")
    night.wait(code=3)

    for word in "ba":
        project.cli("land", night.ids[word])

    night.wait()
    assert (night.landed(), sorted(night.called())) == (list("bac"), list("abc"))
    assert (night.saw("c"), cluster.refs()) == (["a", "b"], [])
