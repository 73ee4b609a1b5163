"""Trains a large dense layer without a copy of its matrix for each client.

A step of SGD adds to the matrix the outer products of the layer's inputs and output gradients. A
client keeps those rows, the factors, and all clients of a chunk multiply by the one shared matrix.
"""
