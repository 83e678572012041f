FROM python:3.11-slim-bookworm

# Software OpenGL, for dm_control's pixels and GIFs. Debian removes superseded versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libosmesa6 \
    && rm -rf /var/lib/apt/lists/*

# In a layer of its own, so that a change to the source does not download it again.
RUN pip install --no-cache-dir torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY agent /src/agent
COPY envs /src/envs
COPY configs /src/configs
RUN pip install --no-cache-dir /src \
    && useradd --create-home --uid 1000 dreamer

USER 1000
WORKDIR /home/dreamer
ENTRYPOINT ["steadydream"]
CMD ["--help"]
