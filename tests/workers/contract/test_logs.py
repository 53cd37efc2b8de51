import io

import pytest

from gearsweep_workers.contract.logs import cause_line, excerpt, read_log


@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        (
            "ATC start working now.\nATC run failed, please check the log\n",
            "E19010: No parser is registered for Op [a, optype [ai.onnx::11::Foo]].",
            "\n  Solution: check the version\nplease check the log",
        ),
        (
            "[W] a cast failed to fold\n\x1b[31m",
            "[E] [TRT] no plugin for Foo",
            "\x1b[0m\n[E] Engine set up failed\n&&&& FAILED TensorRT.trtexec",
        ),
        (
            'an error was handled\nTraceback (most recent call last):\n  File "a.py"\n    fail()\n',
            "KeyError: 'x'",
            "\n",
        ),
        (
            'Traceback (most recent call last):\n  File "a.py"\n'
            "RuntimeError: Exception from src/core.cpp:9:\nCheck 'ok' failed at src/pool.cpp:3:\n",
            "Kernel after dilation is larger than the data",
            "\n\n",
        ),
        ("step 1\nstep 2\n", "no kernel", "\n\n"),
        ("", "please check the log", ""),
        ("", "", ""),
    ],
)
def test_the_line_that_holds_the_cause(before, cause, after):
    assert cause_line(before + cause + after) == cause


STARTED = "ATC start working now, please wait for a moment.\n....\n"
FAILED = "ATC run failed, Please check the detail log, Try 'atc --help' for more information\n"
NOISE = "[INFO] GE(81,atc.bin):2025-03-01-10:00:00.100.200 [pass.cc:9] ran a pass\n"


# In the form of ATC's logs in public bug reports, with names and details of our own.
@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        (
            "[ERROR] GE(81,atc.bin):2025-03-01 [task.cc:41] ErrorNo: -1(failed) stage 2\n" + FAILED,
            "E20001: [PID: 81] 2025-03-01-10:00:01 Failed to compile Op [a/b]. (optype: [Foo])",
            "\n        Possible Cause: an argument is invalid.\n        Solution: read the log.\n",
        ),
        (
            "te/platform.py:3: SyntaxWarning: invalid escape sequence\n"
            + FAILED
            + "E19999: Inner Error!\n",
            "op[head/Concat], the shapes of its inputs differ[FUNC:Infer][FILE:concat.cc][LINE:7]",
            "\n        TraceBack (most recent call last):\n        build graph failed, ret 1\n",
        ),
        (
            "W11001: Op [a/Cast] is not in the preferred library\n" + FAILED,
            "EZ3003: No kernel is found for [a/Det], optype [MatrixDeterminant].",
            "\n        Solution: ask for the operator.\n",
        ),
    ],
)
@pytest.mark.parametrize("noise", [0, 200, 100_000])
def test_atcs_cause_is_found_and_kept_however_long_the_log(before, cause, after, noise):
    text = STARTED + NOISE * 100 + before + f"\x1b[31m{cause}\x1b[0m" + after + NOISE * noise
    log = read_log(io.BytesIO(text.encode()))
    assert cause_line(log) == cause
    kept = excerpt(log, "compiled/gear0.log", has_failed=True)
    assert (cause + after[:30] in kept, "\x1b" in kept, len(kept) < 4200) == (True, False, True)
    assert "cut: the whole log is compiled/gear0.log" in kept
    assert kept.endswith(log[-100:])
