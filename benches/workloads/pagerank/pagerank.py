"""Ranks a scale-free graph of some 2,000 vertices with igraph."""

import os
import random

# Threads would add the ranks up in another order on each kind of host.
os.environ["OMP_NUM_THREADS"] = "1"

import igraph


def handler(event: dict[str, int], context: object) -> dict[str, list[float]]:
    random.seed(event["seed"])
    graph = igraph.Graph.Barabasi(random.randint(1500, 2500), 10)
    return {"best": [round(rank, 9) for rank in sorted(graph.pagerank(), reverse=True)[:10]]}
