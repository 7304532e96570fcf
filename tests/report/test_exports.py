import json
import shlex

from hypothesis import given
from hypothesis import strategies as st

from autotune.config.settings import Settings, knob_values
from autotune.report.exports import export

KNOBS = knob_values(Settings(6, 64, 4, True, True, 2, 1))


def test_each_tool_gets_its_own_arguments_and_is_told_what_is_left():
    text, left = export(KNOBS, "hf")
    assert "--dataloader_num_workers 6" in text and "--dataloader_persistent_workers true" in text
    assert set(left) == {"intra_op_threads", "worker_threads"}
    text, left = export(KNOBS, "timm")
    assert text == "--workers 6 --batch-size 64 --pin-mem" and {"prefetch_factor", "persistent_workers"} < set(left)
    assert "export OMP_NUM_THREADS=2" in export(KNOBS, "env")[0].splitlines()
    assert json.loads(export(KNOBS, "json")[0]) == KNOBS


def test_without_workers_no_invalid_argument_is_given():
    alone = knob_values(Settings(0, 8))
    assert "prefetch" not in export(alone, "hf")[0]
    assert "++data.prefetch_factor=null" in export(alone, "hydra")[0]


@given(st.text(min_size=1))
def test_a_prefix_stays_text_in_a_shell(prefix):
    assert shlex.split(export(KNOBS, "hydra", prefix)[0])[0] == f"++{prefix}.num_workers=6"
