name: auto # ddp on several ranks, no wrapper on one
