"""What the coordinator decides. It is pure: no Ray, no threads, no clock and no I/O.

`step.step` takes an event. The rule that the event concerns records what has happened, and then each rule's `advance`
looks at the whole state and does what is due.
"""
