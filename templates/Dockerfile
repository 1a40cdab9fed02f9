# The images for `sandbox serve`:
#
#   docker build --target base -t sandbox-base templates
#   docker build --target interpreter -t sandbox-interpreter templates
FROM debian:stable-slim AS base
RUN --mount=source=provision,target=/provision sh /provision base
USER user
WORKDIR /home/user

FROM base AS interpreter
USER root
RUN --mount=source=provision,target=/provision sh /provision interpreter
USER user
