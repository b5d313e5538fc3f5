import subprocess
import sys

SCRIPT = r"""
import io, sys
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.output import flush_output, forward_output

mailbox = Mailbox()
forward_output(lambda: mailbox)
sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
print("10%\r100%", end="")
sys.stdout.buffer.write(" é\n".encode()[:2])
sys.stdout.buffer.write(" é\n".encode()[2:])
print(sys.stdout.isatty(), sys.stdout.fileno(), file=sys.stderr)
sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
print("wrapped")
flush_output()
print(ascii([(one.text, one.to_stderr) for one in mailbox.collect()[1]]), file=sys.__stdout__)
"""


def test_a_script_can_do_with_its_output_what_it_does_outside_a_run():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    *for_the_logs, sent = ended.stdout.splitlines()
    assert for_the_logs == ["10%", "100% é", "wrapped"] and ended.stderr == "False 1\n"
    assert sent == ascii([("100% é", False), ("False 1", True), ("wrapped", False)])
