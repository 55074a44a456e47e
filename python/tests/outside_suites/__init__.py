"""Runs test suites that others wrote in several variants, for test_outside_suites.py.

A suite is split into shards. A worker is one process, which runs one shard in one variant and
writes a journal. `workers` starts them all, and `comparison` compares their journals.
"""
