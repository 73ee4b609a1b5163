"""What real devices would spend: FLOPs, memory and network bytes."""
