from stand_in import build

build()
