"""The parts that an example can belong to: a split of the clients' data, or the server's set."""

SPLIT_NAMES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)  # indices into SPLIT_NAMES
SERVER = 3  # an official test set, which belongs to no client
FINETUNE = "finetune"  # a fourth split, which only `set_aside` makes
PUBLIC = "public"  # the server's own examples, which only `with_public` makes
