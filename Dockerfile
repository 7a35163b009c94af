# Stands in for vLLM's image. See docs/install.md.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --locked --release --package tokenmill && cp target/release/tokenmill /usr/local/bin/

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/tokenmill /usr/local/bin/
COPY LICENSE /usr/share/doc/tokenmill/
# Many manifests replace the entry point with `vllm serve`. The address is a variable so that it holds for those too.
RUN ln -s tokenmill /usr/local/bin/vllm
ENV TOKENMILL_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["tokenmill", "serve"]
