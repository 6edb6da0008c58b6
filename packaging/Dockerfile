# Run from the repository root: docker build -t stackproof -f packaging/Dockerfile .
# BUILDER is a Debian image with Rust and a C compiler. packaging/builder-image makes one without a registry.
ARG BUILDER=rust:1-bookworm
FROM $BUILDER AS build
# `quick` builds in a fifth of the time, and gives a slower and larger program.
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN cargo build --locked --profile "$PROFILE" && packaging/root "target/$PROFILE/stackproof" /out

FROM scratch
COPY --from=build /out /
ENV STACKPROOF_STATE_DIR=/var/lib/stackproof PATH=/usr/bin
LABEL stackproof.name=stackproof
VOLUME /var/lib/stackproof
EXPOSE 10462
HEALTHCHECK --interval=30s --timeout=30s CMD ["stackproof", "alive"]
ENTRYPOINT ["stackproof"]
CMD ["serve"]
