# An earlier release's image, made with no compiler: the present one, with that release's packages
# in place of ours. The context is the site-packages folder of a venv that has the release.
FROM replaymesh:test
# The build cache does not look into a mounted folder, so this tells the releases apart.
ARG COMMIT
USER 0
RUN --mount=target=/release packages=$(echo /opt/venv/lib/python3*/site-packages) \
    && rm -r "$packages"/replaymesh* /opt/examples && cp -a /release/replaymesh* "$packages" \
    && python -c "import replaymesh; replaymesh.Buffer(capacity=1)" && echo "$COMMIT" >/opt/commit
USER 10001:10001
