"""The local runner: confirmation of batched results, and no listening sockets."""

import os

import psutil
from support import draw_normal, make_single_node_case

import studykit
from studykit import Study
from studykit.execution.runner import Runner
from studykit.providers import Outcome, Provider, ProviderSpec


def test_a_local_run_opens_no_port():
    def report_listening_ports(model, inputs):
        """Raise `NotImplementedError` listing the new listening ports of the parent process and its children."""
        parent = psutil.Process(os.getppid())
        ports = {
            connection.laddr.port
            for process in (parent, *parent.children())
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        raise NotImplementedError(f"ports {sorted(ports - existing_ports)}")

    existing_ports = {
        connection.laddr.port
        for process in (psutil.Process(), *psutil.Process().children())
        for connection in process.net_connections()
    }
    results = studykit.run(
        Study(dtypes="float32", providers=["cpu", report_listening_ports], draws=1, op={"Abs": {"shapes": [[[2]]]}})
    )
    assert results.frame.cause.iloc[-1].endswith("ports []")


class BatchCorruptingProvider(Provider):
    def run(self, case):
        x = case.inputs["x0"]
        return Outcome([x if x.size == 3 else -x])

    def run_cases(self, cases):
        return [Outcome([case.inputs["x0"] + 1], is_batched=True) for case in cases]


def test_a_finding_of_a_batch_is_confirmed_alone():
    cases = [make_single_node_case("Neg", draw_normal(size)) for size in (2, 3, 4)]
    with Runner([BatchCorruptingProvider(ProviderSpec.parse("batches"))]) as runner:
        verdicts = [record.verdict for records in runner.measure_cases(cases) for record in records]
    assert verdicts == ["rounding", "wrong", "rounding"]
