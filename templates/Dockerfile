# The images that `sandbox serve --build-templates` builds.
FROM debian:stable-slim AS base
RUN --mount=source=provision,target=/provision sh /provision base
USER user
WORKDIR /home/user

FROM base AS interpreter
USER root
RUN --mount=source=provision,target=/provision sh /provision interpreter
USER user

FROM interpreter AS libraries
USER root
RUN --mount=source=provision,target=/provision sh /provision libraries
USER user
