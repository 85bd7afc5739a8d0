"""The releases of torch that the diagnosis is tested on. Proofs hold only there, and newer ones are trusted less."""

OLDEST, NEWEST = (2, 4), (2, 16)
OLDEST_BY_BACKEND = {"gloo": OLDEST, "nccl": (2, 6), "nccl2": (2, 15)}
