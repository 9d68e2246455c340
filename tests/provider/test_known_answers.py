"""A GPU earns trust before it answers: faults planted in the simulator show before any result."""

import re
import shutil
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import kvfuse
from kvfuse.tools.self_test.compressed_checks import compressed_checks
from kvfuse.tools.self_test.graphs import Check, Graph, Sizes
from kvfuse.tools.self_test.latent_checks import latent_checks
from kvfuse.tools.self_test.sparse_checks import sparse_checks
from tests.ops.attention import test_arranged, test_value_sizes
from tests.ops.cache import test_locate_whole
from tests.ops.matmul.test_hand_overs import HalfLayer
from tests.ops.matmul.test_staged import Product
from tests.simulator import faults
from tests.simulator.building import ROOT
from tests.simulator.rocm import rocm_path
from tests.simulator.trace import take_errors, tracing, usage
from tests.support.ops import catalogue, draws
from tests.support.ops.experts import Layer
from tests.support.ops.recurrent import Conv, Delta, model_of
from tests.support.ops.sequences import Sequences
from tests.support.provider.decoders import DECODERS, MERGING, Conversation

pytestmark = pytest.mark.simulator

FP16, INT4 = DECODERS["fp16"], DECODERS["int4"]
GPU = "gpu:0"
_SMALL = Sizes(64, 4, 2, 16, context=160, prompt=144, vocabulary=520)
_CHECKS = sparse_checks(_SMALL) + latent_checks(_SMALL) + compressed_checks(_SMALL)
EXPERTS = {
    "routed experts": Layer("fp16", "fp8", 128, 64, block=64, route={"sigmoid": 1}),
    "given experts": Layer("fp32", "int8", hidden=48, width=80, k=1),
}
OTHER_OPS = {check.name: check for check in _CHECKS} | {
    **{name: layer.model for name, layer in EXPERTS.items()},
    "wider values": test_value_sizes.model_of(test_value_sizes.FORMS["wider"]),
    "windows": test_locate_whole.model,
    "recurrent": model_of([Delta("fp32", 2, 6, 16, 24), Conv("fp16", 300, 3, is_gated=True)]),
}
_INFO = 1  # ORT's log severity
_UNFINISHED = "the next session goes on"


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """None are kept yet, but the compiled kernels are."""
    kernels = rocm_path() / "cache" / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("KVFUSE_CACHE", str(tmp_path))
    monkeypatch.delenv("KVFUSE_CHECK", raising=False)
    return tmp_path / "checks"


def open_once(model, device=GPU, samples=False, **settings):
    options = ort.SessionOptions()
    options.log_severity_level = _INFO
    for name, value in settings.items():
        options.add_session_config_entry(f"ep.kvfuse.{name}", value)
    return kvfuse.session(model.rewritten, device, options, samples)


@pytest.fixture
def open_checked(capfd):
    """Gives a session and the log. The simulator is slow, so the check may take several."""

    def open_until_complete(*arguments, **settings):
        log = ""
        while True:
            session = open_once(*arguments, **settings)
            log += (latest := capfd.readouterr().err)
            if _UNFINISHED not in latest:
                return session, log

    return open_until_complete


def converse(model, session):
    talk = Conversation(model, kvfuse.KVCache(session, 1, 100))
    for tokens in (40, 1, 1, 1, 3, 12, 20):
        talk.step(tokens)


def is_checked_anew(model=FP16, device=GPU, **settings):
    with tracing() as trace:
        open_once(model, device, **settings)
    return bool(trace.kernels())


@pytest.mark.parametrize("model", [*DECODERS.values(), MERGING], ids=[*DECODERS, "merging"])
def test_every_kernel_of_a_conversation_was_launched_and_replayed_first(model, open_checked, capfd):
    with tracing() as check:
        session, log = open_checked(model)
    assert set(check.details("launch")) == set(check.details("replayed"))
    with tracing() as steps:
        converse(model, session)
    log += capfd.readouterr().err
    assert "leaves out" not in log
    assert "replay is wrong" not in log
    assert "graph_launch" in steps.kinds()
    # A step begins with `locate`, and a check at first need comes between two steps.
    tried, is_in_step = set(check.details("replayed")), False
    for kind, name in steps:
        is_in_step = name.startswith("locate") or (is_in_step and kind != "synchronise")
        if kind == "replayed" and not is_in_step:
            tried.add(name)
        assert name in tried or not (is_in_step and kind in ("launch", "replayed"))


@pytest.mark.parametrize("name", ["FEATURES", "QUANTISED", "OFFSET", "PAGED", "CONCAT"])
def test_right_kernels_pass_with_every_feature(name, open_checked):
    _, log = open_checked(getattr(catalogue, name), "gpu:1")
    assert re.search(r"has passed [1-9]\d* questions", log)
    assert "leaves out" not in log


@pytest.mark.parametrize("name", OTHER_OPS)
def test_the_other_ops_pass_and_a_lost_kernel_of_theirs_does_not(name, open_checked, tmp_path):
    model = OTHER_OPS[name]
    if isinstance(model, Check):
        model = SimpleNamespace(rewritten=Graph(model.build, 1).save(tmp_path / "model"))
    with tracing() as trace:
        assert "leaves out" not in open_checked(model, graphs="off")[1]
    for function in trace.functions():
        shutil.rmtree(tmp_path / "checks", ignore_errors=True)
        with faults.lost_kernel(function), pytest.raises(kvfuse.Error, match=function):
            open_checked(model, graphs="off")
        take_errors()  # the next kernel may have taken the lost one's poison for an index


def test_every_op_of_the_gpu_has_an_answer():
    def names(path, pattern):
        return set(re.findall(pattern, (ROOT / "custom_ops" / path).read_text()))

    answered = names("runtime/trust/question.cpp", r'{"(\w+)", pose_')
    kernelless = {"CheckOperands"}
    assert answered | kernelless == names("generated/gpu_ops.h", r"ops::(\w+)::kSignature")


_FUNCTIONS = (
    "locate rotary embed arrange project_batch normalise gemm project_finish decode prefill "
    "grow last_token summarise_logits sample"
)


@pytest.mark.parametrize("function", _FUNCTIONS.split())
def test_a_kernel_that_writes_nothing_is_named(function, open_checked):
    named = rf"fails the known-answer check: the kernel [^:]*\b{function}(_\d+|\b)[^:]* is wrong"
    with faults.lost_kernel(function), pytest.raises(kvfuse.Error, match=named):
        open_checked(FP16, samples=True, graphs="off")


@pytest.mark.parametrize("function", [None, "tell_texts", "summarise_requests", "sample_requests"])
def test_the_kernels_that_draw_for_requests_are_checked(function, open_checked):
    model = SimpleNamespace(rewritten=draws.saved())
    if not function:
        assert "leaves out" not in open_checked(model)[1]
        return
    with faults.lost_kernel(function), pytest.raises(kvfuse.Error, match=function):
        open_checked(model, graphs="off")


@pytest.mark.parametrize(
    ("fault", "function"),
    [
        (faults.lost_kernel, "arrange_lines"),
        (faults.lost_kernel, "project_staged"),
        (faults.skewed_kernel, "project_staged"),
    ],
)
def test_a_wrong_kernel_on_demand_fails_the_steps_that_need_it(fault, function, open_checked):
    named = rf"fails the known-answer check: the kernel [^:]*\b{function}[^:]* is wrong"
    talk = Conversation(FP16, kvfuse.KVCache(open_checked(FP16, graphs="off")[0], 1, 100))
    talk.step(2)
    with fault(function), pytest.raises(kvfuse.Error, match=named):
        talk.step(20)
    with pytest.raises(kvfuse.Error, match=named):
        talk.step(20)
    talk.step(1)


# Places in ProjectParams, and wrong bytes for them. Each spoils one use of a kernel only.
_HUGE_EPSILON, _NOT_ARRANGING, _SHIFTED_OUTPUT = (27, 0x42), (68, 0), (88, 16)


@pytest.mark.parametrize(
    ("function", "fault", "rows"),
    [
        ("finish_into_lines", _HUGE_EPSILON, 20),
        ("project_staged", _NOT_ARRANGING, 20),
        ("project_batch", _NOT_ARRANGING, 5),
    ],
)
def test_what_a_projection_hands_to_the_next_is_checked(
    function, fault, rows, open_checked, verdicts, tmp_path, capfd
):
    layer = HalfLayer(tmp_path)
    session, log = open_checked(layer, "gpu:1", blas="off")
    layer.check(session, rows)
    assert not re.search("leaves out|replay is wrong", log + capfd.readouterr().err)
    shutil.rmtree(verdicts)
    named = rf"fails the known-answer check: the kernel [^:]*\b{function}[^:]* is wrong"
    with faults.misread_argument(function, *fault), pytest.raises(Exception, match=named):
        layer.check(open_checked(layer, "gpu:1", blas="off")[0], rows)


_OTHER_BITS = (296, 8)  # in AttentionParams


@pytest.mark.parametrize(("batch", "tokens"), [(3, 1), (19, 1), (2, 9)])
def test_what_attention_hands_to_a_projection_is_checked(
    batch, tokens, open_checked, verdicts, capfd
):
    def step():
        session, log = open_checked(test_arranged.FIRST, "gpu:1", blas="off")
        Sequences(test_arranged.FIRST, session, [5] * batch, 16).step(tokens)
        return log + capfd.readouterr().err

    assert not re.search("leaves out|replay is wrong", step())
    shutil.rmtree(verdicts)
    named = r"fails the known-answer check: the kernel [^:]*\bdecode[^:]* is wrong"
    with (
        faults.misread_argument("decode", *_OTHER_BITS),
        pytest.raises(Exception, match=named),
    ):
        step()


def test_whole_tiles_are_checked_though_cut_ones_have_passed(tmp_path):
    product = Product(tmp_path, "gpu:1", "fp16", "int", 4, 32, None, 4096, 40)
    with faults.misread_argument("project_staged", *_SHIFTED_OUTPUT):
        product.check(17)
        with pytest.raises(Exception, match=r"project_staged\w* is wrong"):
            product.check(128)


def test_a_kernel_on_demand_is_checked_once_for_all_sessions(open_checked):
    def products():
        talk = Conversation(FP16, kvfuse.KVCache(open_checked(FP16, graphs="off")[0], 1, 100))
        with tracing() as trace:
            talk.step(20)
        return trace.functions()["project_staged"]

    assert products() > products() > 0


def test_a_replay_that_is_wrong_on_demand_ends_all_replays(open_checked, capfd):
    talk = Conversation(FP16, kvfuse.KVCache(open_checked(FP16)[0], 1, 100))
    for _ in range(3):
        talk.step(1)
    with faults.replay_that("loses its last node"):
        talk.step(20)
        talk.step(1)
    assert "graph replay is wrong" in capfd.readouterr().err


def test_experts_are_mixed_in_the_check_as_often_as_their_router_chooses():
    with (
        faults.lost_kernel("mix_choices"),
        pytest.raises(Exception, match=r"mix_choices.* is wrong"),
    ):
        open_once(EXPERTS["routed experts"].model)


def test_the_kernels_of_experts_groups_are_checked_on_demand(open_checked, capfd, verdicts):
    layer = EXPERTS["routed experts"]
    open_checked(layer.model, graphs="off")
    kept = set(verdicts.iterdir())

    def run():
        for verdict in set(verdicts.iterdir()) - kept:
            verdict.unlink()
        open_once(layer.model, graphs="off").run(None, layer.feed((1, 40)))

    run()
    assert "leaves out" not in capfd.readouterr().err
    for function in ("group_choices", "arrange_groups", "project_staged_groups"):
        with faults.lost_kernel(function), pytest.raises(Exception, match=f"{function}.* is wrong"):
            run()
        take_errors()


@pytest.mark.parametrize("function", ["rotary", "project_rows", "project_batch", "decode", "gemm"])
def test_a_kernel_whose_numbers_are_a_little_off_is_named(function, open_checked):
    named = rf"the kernel [^:]*\b{function}[^:]* is wrong: element \d+ of .* is [-\d.e]+, not "
    with faults.skewed_kernel(function), pytest.raises(kvfuse.Error, match=named):
        open_checked(FP16, graphs="off")


def test_what_is_turned_off_is_not_held_against_the_gpu(open_checked):
    with faults.lost_kernel("gemm"):
        with pytest.raises(kvfuse.Error, match="blas=off avoids"):
            open_checked(INT4, graphs="off")
        converse(INT4, open_checked(INT4, graphs="off", blas="off")[0])
    with faults.lost_kernel("monokernel"), pytest.raises(kvfuse.Error, match="monokernel=off"):
        open_checked(FP16, monokernel="on")


def test_a_right_monokernel_passes(open_checked):
    with tracing() as trace:
        open_checked(MERGING, monokernel="on", graphs="off")
    assert trace.functions()["monokernel"] > 5


@pytest.mark.parametrize("fault", faults.REPLAY_FAULTS)
def test_a_wrong_replay_gives_way_to_launches(fault, open_checked):
    with faults.replay_that(fault):
        session, log = open_checked(FP16)
        assert re.search("graph replay is wrong on .* launched one by one", log)
        with tracing() as trace:
            converse(FP16, session)
    assert "graph_launch" not in trace.kinds()


def test_a_wrong_replay_is_remembered_for_every_model(capfd):
    with faults.replay_that("overtakes copies"):
        open_once(catalogue.BARE)
    capfd.readouterr()
    with tracing() as trace:
        open_once(FP16)
    assert "graph_launch" not in trace.kinds()
    assert "graph replay is wrong" in capfd.readouterr().err
    with pytest.raises(kvfuse.Error, match=r"graph replay is wrong .* the option graphs is on"):
        open_once(FP16, graphs="on")


def test_a_failed_capture_is_no_verdict_on_replay(open_checked):
    with faults.failing_captures():
        assert "replay is wrong" not in open_checked(catalogue.BARE)[1]
    with faults.replay_that("loses its last node"):
        assert "replay is wrong" in open_checked(catalogue.BARE)[1]


def test_the_verdict_is_kept_for_one_chip_runtime_and_set_of_kernels(open_checked, verdicts):
    bare = catalogue.BARE
    open_checked(bare)
    assert not is_checked_anew(bare)
    assert is_checked_anew(bare, "gpu:1")
    assert is_checked_anew(catalogue.COUNTED)
    with faults.another_release():
        assert is_checked_anew(bare)
    assert not is_checked_anew(bare)
    for verdict in verdicts.iterdir():
        verdict.write_bytes(verdict.read_bytes()[:-1])
    assert is_checked_anew(bare)


def test_a_failure_is_kept_until_its_file_is_deleted(verdicts):
    with faults.lost_kernel("locate"), pytest.raises(kvfuse.Error) as first:
        open_once(catalogue.BARE)
    with pytest.raises(kvfuse.Error) as second:
        open_once(catalogue.BARE)
    assert str(second.value) == str(first.value)
    assert not is_checked_anew(catalogue.BARE, check="off")
    (verdicts / re.search(r"delete \S+/checks/(\w+)", str(first.value))[1]).unlink()
    assert is_checked_anew(catalogue.BARE)


def test_a_slow_gpu_is_checked_in_parts(capfd):
    with faults.slow_launches(milliseconds=150), tracing() as early:
        open_once(FP16, graphs="off")
    first = capfd.readouterr().err
    assert _UNFINISHED in first
    with tracing() as trace:
        open_once(FP16, graphs="off")
    assert "embed" in early.functions().keys() - trace.functions().keys()
    counts = re.findall(r"has passed (\d+) questions", first + capfd.readouterr().err)
    assert 0 < int(counts[0]) < int(counts[1])


def test_it_holds_nothing_afterwards():
    def held(**settings):
        session = open_once(catalogue.BARE, **settings)
        return usage(), session.get_providers()

    assert held(check="off") == held()
