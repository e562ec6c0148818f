"""Compares a job whose ranks each hold a part of the tensors with one process that holds them whole.

Each rank lists its pieces. From all the lists, `assemble` works out how every tensor of the golden is split, and how
far off each piece is. Then each rank is judged as usual on those distances. No two ranks' elements are ever loaded.
"""
