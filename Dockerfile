# nvidia-cdi-hook runs on the node, outside the image, so the node's glibc must be as new as the one that it is linked
# against. That is why the build image is the oldest Debian that Go is published for.
ARG BUILD_IMAGE=docker.io/library/golang:1.26-bookworm
# The NVIDIA driver's libraries need glibc and nothing else.
ARG BASE_IMAGE=gcr.io/distroless/base-nossl-debian12

# The build runs on the builder's own architecture, and cross-compiles for the other.
FROM --platform=$BUILDPLATFORM $BUILD_IMAGE AS build
ARG TARGETARCH
RUN [ -z "$TARGETARCH" ] || [ "$TARGETARCH" = "$(go env GOHOSTARCH)" ] || \
    { apt-get update && apt-get install --yes --no-install-recommends "crossbuild-essential-$TARGETARCH"; }
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION
RUN make image-files ARCH="$TARGETARCH" VERSION="$VERSION" OUT=/out

FROM $BASE_IMAGE
ARG VERSION
LABEL org.opencontainers.image.title=gpuward \
      org.opencontainers.image.licenses=Apache-2.0 \
      org.opencontainers.image.version=$VERSION
COPY --from=build /out/ /usr/bin/
COPY LICENSE /usr/share/doc/gpuward/
# On a node with two hundred cores, the Go runtime would otherwise take more memory than the plugin does.
ENV GOMAXPROCS=4
ENTRYPOINT ["gpuward"]
CMD ["run"]
