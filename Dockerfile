# One image for the operator, the shards and the CartPole example.
ARG BASE_IMAGE=python:3.11-slim-bookworm

# Splits out the two lists of packages, so that other edits to these files reinstall nothing.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml requirements-dev.txt ./
RUN python -c "import re, tomllib; \
file = tomllib.load(open('pyproject.toml', 'rb')); extras = file['project']['optional-dependencies']; \
name = lambda line: re.match(r'[\w-]*', line)[0].lower().replace('_', '-'); \
pinned = {name(line): line for line in open('requirements-dev.txt').read().splitlines()}; \
write = lambda path, lines: open(path, 'w').write('\n'.join(pinned.get(name(l), l) for l in lines)); \
write('/run.txt', file['project']['dependencies'] + sum((extras[name] for name in ('operator', 'urls', 'aio', 'gymnasium')), [])); \
write('/build.txt', file['build-system']['requires'] + ['cmake', 'ninja'])"

FROM ${BASE_IMAGE} AS build
RUN apt-get update -qq && apt-get install -qqy --no-install-recommends g++ >/dev/null
COPY --from=requirements /build.txt /
RUN python -m venv /opt/venv && /opt/venv/bin/pip install -q --no-cache-dir --no-compile -r /build.txt
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /src
# The C++ is compiled first, beside empty packages, so that a Python edit does not compile it again.
COPY pyproject.toml ./
COPY cpp cpp
RUN touch README.md && mkdir -p client/replaymesh buffer_pod/replaymesh_shard operator/replaymesh_operator \
    && pip wheel -q --no-build-isolation --no-deps --wheel-dir /tmp/first .
COPY . .
RUN pip install -q --no-build-isolation --no-deps --no-warn-script-location --root /installed . \
    && cp -r examples /installed/opt/examples

FROM ${BASE_IMAGE}
COPY --from=requirements /run.txt /opt/requirements.txt
RUN python -m venv /opt/venv && /opt/venv/bin/pip install -q --no-cache-dir -r /opt/requirements.txt \
    && groupadd --gid 10001 replaymesh && useradd --uid 10001 --gid 10001 --no-create-home replaymesh
COPY --from=build /installed/opt /opt
# USER stands in for the passwd entry where a cluster assigns a UID of its own.
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 USER=replaymesh
USER 10001:10001
CMD ["replaymesh", "--help"]
