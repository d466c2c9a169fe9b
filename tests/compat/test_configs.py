from omegaconf import OmegaConf

from resumable._compat.configs import settings_of


def test_omegaconfs_values_are_read_from_its_nodes():
    config = OmegaConf.create({"seed": None, "checks": False, "name": "${seed}", "train": {"epochs": 3}})
    settings = settings_of(config, unknown=...)
    assert settings_of(settings.pop("train"), unknown=...) == {"epochs": 3}
    assert settings == {"seed": None, "checks": False, "name": ...}
