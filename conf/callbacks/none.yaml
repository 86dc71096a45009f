# Extra Lightning callbacks, each as `name: {_target_: ...}`. What keeps the promises is not listed here.
{}
