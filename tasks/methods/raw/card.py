"""The card of a bundle for raw k-space."""

from models.networks.spec import NetworkSpec
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.card import Card
from tasks.methods.recon.card import ReconHistory

NETWORK = NetworkSpec("cascade", (40, 56, 80), depth=4)
ENDINGS = ("desc-recon_T2w", "desc-uncertainty_T2w", "desc-residual_T2w")


class RawCard(Card):
    preprocess: PreprocessSettings
    """How the T1w is prepared."""
    training: ReconHistory = ReconHistory()
