# Packaging, and what runs on a cluster with a kubelet. Each script's --help lists the variables that it reads.

OUT ?= bin/image

.PHONY: demo e2e image image-files dist

demo e2e image image-files dist: export VERSION := $(VERSION)

demo: ## Show a GPU break and return, on a local cluster with simulated GPUs; KEEP=1 leaves it up
	@hack/demo.sh

e2e: ## Test the image and the chart under a real kubelet, on both Kubernetes versions or on K8S; needs root
	hack/e2e.sh

image: ## Build the container image IMAGE with docker or buildah
	hack/image.sh

image-files: ## Build the image's programs for ARCH into OUT, as the Dockerfile does
	hack/image-files.sh "$(OUT)"

dist: ## Build the programs for amd64 and arm64, the packaged chart and their checksums into dist/
	hack/dist.sh
