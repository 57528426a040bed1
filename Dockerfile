FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY deploy/requirements.lock ./
RUN python -m venv /opt/treevault \
    && /opt/treevault/bin/pip install --no-cache-dir --require-hashes --requirement requirements.lock
COPY pyproject.toml README.md ./
COPY schemas schemas
COPY storage storage
COPY library library
COPY app app
RUN /opt/treevault/bin/pip install --no-cache-dir --no-deps . && /opt/treevault/bin/pip check

FROM python:3.11-slim-bookworm
# A platform may run the image under any uid, so /data is open to all, as /tmp is.
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin treevault \
    && install -d -o treevault -g treevault -m 1777 /data
COPY --from=build /opt/treevault /opt/treevault
ENV PATH=/opt/treevault/bin:$PATH \
    TREEVAULT_DATA=/data TREEVAULT_HOST=0.0.0.0
USER 10001
VOLUME /data
EXPOSE 8700
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-m", "treevault_app.server.healthcheck"]
ENTRYPOINT ["treevault"]
CMD ["serve"]
