"""What a standby may do ahead of time, and where it stops. That takes a process of its own, as an audit hook stays."""

import json
import subprocess
import sys

SCRIPT = """
import json, logging, multiprocessing, os, pathlib, shutil, socket, sqlite3, subprocess, sys, tempfile, threading
import fsspec, h5py, keras, numpy as np, pyarrow as pa, pyarrow.parquet as pq, tensorflow as tf
from shardpoint_workers.standby import effects

class Stopped(BaseException):
    pass

def stop(reason):
    reasons.append(reason)
    raise Stopped

def in_thread(work):
    threading.excepthook = lambda _: None
    (thread := threading.Thread(target=work)).start()
    thread.join()

def import_unknown():
    sys.audit("import", "lmdb.cpython", "/somewhere/cpython.so", None, None, None)

os.chdir(sys.argv[1])
pathlib.Path("there").write_text("the worker's")
h5py.File("weights.h5", "w").close()
server = socket.create_server(("127.0.0.1", 0))
model, found = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), {}
watch = effects.Effects(stop, lambda: False)
watch.begin()
for case in json.loads(sys.argv[2]):
    reasons = []
    sys.settrace(watch._on_call)  # which an exception from it has turned off
    try:
        exec(case)
    except Stopped:
        pass
    found[case] = bool(reasons)
print(json.dumps([found, sorted(os.listdir()), pathlib.Path("there").read_text()]), flush=True)
os._exit(0)
"""
HARMLESS = [
    "open('there').read()",
    "h5py.File('weights.h5').close()",
    "os.makedirs('.', exist_ok=True)",
    "with tempfile.TemporaryDirectory() as own: open(f'{own}/a', 'w').close()",
    "tempfile.NamedTemporaryFile().close()",
    "model(np.ones((1, 2)))",
]
NOTICEABLE = [
    "open('there', 'w')",
    "open('new', 'a')",
    "in_thread(lambda: open('new', 'w'))",
    "os.remove('there')",
    "os.makedirs('logs')",
    "os.replace(tempfile.mkstemp()[1], 'there')",
    "shutil.rmtree('.')",
    "logging.basicConfig(filename='log', force=True)",
    "np.save('array', 1)",
    "sqlite3.connect('tracker.db')",
    "subprocess.run(['touch', 'new'])",
    "multiprocessing.get_context('spawn').Process(target=np.save, args=('new', 1)).start()",
    "socket.create_connection(server.getsockname())",
    "model.save_weights('new.weights.h5')",
    "h5py.File('weights.h5', 'w')",
    "tf.io.write_file('new', 'text')",
    "tf.io.gfile.GFile('new', 'w').write('text')",
    "tf.io.gfile.remove('there')",
    "tf.io.TFRecordWriter('new')",
    "tf.summary.create_file_writer('logs')",
    "tf.train.Checkpoint(one=tf.Variable(1)).write('state')",
    "tf.data.Dataset.range(2).save('rows')",
    "pq.write_table(pa.table({'a': [1]}), 'new')",
    "import_unknown()",
]


def test_a_standby_stops_before_it_leaves_a_trace(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path, json.dumps(HARMLESS + NOTICEABLE)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    stopped, files, text = json.loads(ended.stdout)
    assert stopped == dict.fromkeys(HARMLESS, False) | dict.fromkeys(NOTICEABLE, True)
    assert (files, text) == (["there", "weights.h5"], "the worker's")
