# Targets that need a real S3 server. SeaweedFS comes from conda-forge, through micromamba, and listens on loopback only.
MICROMAMBA ?= micromamba
SEAWEEDFS ?= build/seaweedfs/bin/weed
KILLS ?= 1000

.PHONY: test-s3 bench-s3 soak

test-s3: $(READY) $(SEAWEEDFS)
	SEAWEEDFS=$(SEAWEEDFS) $(BIN)/python -m pytest -q tests/storage -k "s3 or network or upload or download"

bench-s3: $(READY) $(SEAWEEDFS)
	SEAWEEDFS=$(SEAWEEDFS) $(BIN)/python -m benchmarks.speed s3

soak: $(READY) $(SEAWEEDFS)
	SEAWEEDFS=$(SEAWEEDFS) $(BIN)/python -m benchmarks.soak --kills $(KILLS)

build/seaweedfs/bin/weed:
	@command -v $(MICROMAMBA) >/dev/null || { echo "Install micromamba, or pass SEAWEEDFS=/path/to/weed." >&2; exit 1; }
	$(MICROMAMBA) create --yes --quiet --prefix $(abspath build/seaweedfs) --override-channels -c conda-forge seaweedfs=4.18
