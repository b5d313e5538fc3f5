"""Training functions with sharded optimizers and variables. Each writes down what it finds."""

import keras
import numpy as np
import tensorflow as tf

from .notes import Notes, digest, local

RULES = {
    "SGD": lambda **options: keras.optimizers.SGD(0.05, momentum=0.9, **options),
    "RMSprop": lambda **options: keras.optimizers.RMSprop(0.002, **options),
    "Adam": lambda **options: keras.optimizers.Adam(0.002, **options),
    "AdamW": lambda **options: keras.optimizers.AdamW(0.002, **options),
    "Adagrad": lambda **options: keras.optimizers.Adagrad(0.05, **options),
    "Nadam": lambda **options: keras.optimizers.Nadam(0.002, **options),
    "Ftrl": lambda **options: keras.optimizers.Ftrl(0.05, **options),
}
OPTIONS = {
    "plain": {},
    "global norm": {"global_clipnorm": 0.1},
    "norm": {"clipnorm": 0.05},
    "value": {"clipvalue": 0.01},
    "decay": {"weight_decay": 0.1},
    "loss scale": {},
    "accumulation": {"gradient_accumulation_steps": 2},
    "ema": {"use_ema": True, "ema_momentum": 0.7},
    "all": {
        "global_clipnorm": 0.1,
        "weight_decay": 0.1,
        "gradient_accumulation_steps": 2,
        "use_ema": True,
        "ema_overwrite_frequency": 2,
    },
}
IDS = np.random.default_rng(0).integers(0, 7, (50, 3))
TARGETS = np.random.default_rng(1).normal(size=(50, 1)).astype(np.float32)


def make_optimizer(rule, option):
    optimizer = RULES[rule](**OPTIONS[option])
    is_scaled = option in ("loss scale", "all")
    return keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=3) if is_scaled else optimizer


def make_model():
    """Sparse gradients with repeated rows, parts along either axis, empty parts, and a constraint on a whole kernel."""
    drawn = {"kernel_initializer": keras.initializers.GlorotUniform(1)}
    embedding = keras.layers.Embedding(7, 2, keras.initializers.RandomNormal(seed=2))
    hidden = keras.layers.Dense(11, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.9, 1), **drawn)
    layers = [embedding, keras.layers.Flatten(), hidden, keras.layers.Dense(1, **drawn)]
    return keras.Sequential([keras.Input((3,), dtype="int64"), *layers])


def distance(these, those):
    return max(float(np.abs(local(a) - local(b)).max()) for a, b in zip(these, those, strict=True))


def side_by_side(run, out, cases):
    """Each case with a sharded optimizer and with a whole one. In one step a single element overflows."""
    made = {}
    with run.strategy.scope():
        for case in cases:
            made[case, False] = make_model(), make_optimizer(*case.split(", "))
            made[case, True] = make_model(), run.shard_optimizer(make_optimizer(*case.split(", ")))
        start = make_model()
    run.track(**{f"pair{number}": list(pair) for number, pair in enumerate(made.values())})

    def stepper(model, optimizer):
        def replica_step(x, y, spike):
            with tf.GradientTape() as tape:
                losses = (model(x) - y) ** 2
                if hasattr(optimizer, "inner_optimizer"):
                    losses += spike * model.layers[-1].kernel[-1, 0]
            run.minimize(optimizer, losses, model.trainable_variables, tape=tape)

        return tf.function(lambda *batch: run.strategy.run(replica_step, args=batch))

    steps = [stepper(*pair) for pair in made.values()]
    for x, y in run.batches((IDS, TARGETS), 10):
        for step in steps:
            step(x, y, tf.constant(1e37 if run.step == 2 else 0.0))
    for model, optimizer in made.values():
        with run.strategy.scope():
            optimizer.finalize_variable_values(model.trainable_variables)
    for case in cases:
        (whole, its_optimizer), (sharded, optimizer) = made[case, False], made[case, True]
        Notes(run, out).write(
            "case",
            case=case,
            apart=distance(whole.weights, sharded.weights),
            moved=distance(whole.weights, start.weights),
            slots=[sum(local(v).size for v in one.variables if v.ndim) for one in (optimizer, its_optimizer)],
        )


def fitted(run, out, shard=True, export=None):
    notes = Notes(run, out)
    with run.strategy.scope():
        model, optimizer = make_model(), keras.optimizers.AdamW(0.002, global_clipnorm=0.1, use_ema=True)
        model.compile(run.shard_optimizer(optimizer) if shard else optimizer, "mse")
    orders = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey())
    run.fit(model, IDS, TARGETS, batch_size=10, epochs=4, shuffle=False, callbacks=[orders])
    if run.rank == 0:
        model.save(f"{out}/model.keras")
    notes.write("end", weights=[local(one).tolist() for one in model.weights], digest=digest(model.weights))


class Experts(keras.layers.Layer):
    """The sum of five experts' outputs. Each worker runs its own on all examples, or with `axis` None all of them."""

    def __init__(self, run, axis):
        super().__init__()
        self.workers, self.axis = run.world_size, axis
        if axis is None:
            self.kernels = self.add_weight((5, 3, 4), "zeros")
        else:
            self.kernels = run.sharded_variable((5, 3, 4), axis=axis)

    def call(self, x):
        if self.axis is None:
            return tf.reduce_sum(tf.tanh(tf.einsum("bi,eio->beo", x, self.kernels)), (1, 2))
        context = tf.distribute.get_replica_context()
        sizes = context.all_gather(tf.shape(x, tf.int64)[:1], axis=0)
        outputs = tf.tanh(tf.einsum("bi,eio->beo", context.all_gather(tf.identity(x), axis=0), self.kernels))
        total = context.all_reduce("SUM", tf.reduce_sum(outputs, (1, 2)))
        first = tf.reduce_sum(sizes[: context.replica_id_in_sync_group])
        devices = max(context.num_replicas_in_sync // self.workers, 1)
        return total[first : first + tf.shape(x, tf.int64)[0]] / devices


def experts(run, out, axis=0, shard=True, export=None):
    """Its optimizer makes its slots in the first step."""
    notes = Notes(run, out)
    with run.strategy.scope():
        model = tf.Module()
        model.first = keras.Variable(np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3))
        model.experts = Experts(run, axis)
        optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.1)
    run.track(model=model, optimizer=run.shard_optimizer(optimizer) if shard else optimizer)
    variables = [model.first, model.experts.kernels]

    def replica_step(x, y):
        with tf.GradientTape() as tape:
            losses = (model.experts(x @ model.first) - y[:, 0]) ** 2
        run.minimize(optimizer, losses, variables, tape=tape)

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=batch))
    for batch in run.batches((IDS.astype(np.float32) / 7, TARGETS), 10):
        notes.obey()
        step(batch)
        notes.write("step")
    notes.write("end", shape=list(model.experts.kernels.shape), digest=digest(variables + optimizer.variables))
    if export:
        model.serve = tf.function(lambda x: model.experts(x @ model.first), input_signature=[tf.TensorSpec([None, 3])])
        run.export(model, export)


def compiled_for_gpus(run, out):
    """A sharded optimizer and a whole one, each in a step that is traced as XLA has it on GPUs."""
    from tests.support.pretend import xla_on_gpus

    with run.strategy.scope():
        pairs = [(make_model(), make_optimizer("Adam", "all")) for _ in range(2)]
        run.shard_optimizer(pairs[1][1])
        for model, optimizer in pairs:
            optimizer.build(model.trainable_variables)
        start = make_model()
    run.track(pairs=pairs)

    @tf.function(jit_compile=True)
    def replica_step(x, y):
        for model, optimizer in pairs:
            with tf.GradientTape() as tape:
                losses = (model(x) - y) ** 2
            run.minimize(optimizer, losses, model.trainable_variables, tape=tape)

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=batch))
    with xla_on_gpus():
        for batch in run.batches((IDS, TARGETS), 12):
            step(batch)
            if run.step == 3:
                break
    functions = step.get_concrete_function(batch).graph.as_graph_def().library.function
    (whole, _), (sharded, _) = pairs
    Notes(run, out).write(
        "end",
        apart=distance(whole.weights, sharded.weights),
        moved=distance(whole.weights, start.weights),
        ops=sorted({node.op for function in functions for node in function.node_def}),
    )
