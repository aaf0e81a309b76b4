"""Model-to-model steps that follow the precision conversion: the extra outputs and the required recall.

They run on each precision's own graph, so the quantizer never sees their nodes, and each file's parameters are fitted
to that file's logits and embeddings. `steps.py` applies them in order and verifies each. None needs torch.
"""
