# The daemons, the command, the library and etcd. From the repository's root:
#
#   docker build -f tools/deploy/Dockerfile -t ckpt:0.1.0 .
FROM debian:12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
      g++ meson ninja-build pkg-config libisal-dev liburing-dev libflatbuffers-dev \
      flatbuffers-compiler libfmt-dev libspdlog-dev libxxhash-dev libzmq3-dev cppzmq-dev \
      libcli11-dev nlohmann-json3-dev libssl-dev libcurl4-openssl-dev libtomlplusplus-dev \
      libzstd-dev libpugixml-dev libmicrohttpd-dev prometheus-cpp-dev
COPY . /source
RUN meson setup /build /source --prefix=/usr/local -Doptimization=2 && \
    meson install -C /build --destdir /staged --strip

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
      ca-certificates etcd-server libisal2 liburing2 libfmt9 libspdlog1.10 libxxhash0 libzmq5 \
      libssl3 libcurl4 libtomlplusplus3 libzstd1 libpugixml1v5 libmicrohttpd12 \
      libprometheus-cpp-core1.0 && \
    rm -rf /var/lib/apt/lists/*
COPY --from=build /staged /
RUN ldconfig && ckpt --version && ckpt-agent --version && ckpt-coordinator --version
USER 65532
CMD ["ckpt", "--help"]
