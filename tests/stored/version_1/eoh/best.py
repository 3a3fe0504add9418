# A model may have written this program. Read it before you run it outside a sandbox.
# Objective on the training instances: 2.74039


def select_next_node(current_node, destination_node, unvisited_nodes, distance_matrix):
    return unvisited_nodes[0]
