# The server's image. From the top of a checkout: docker build -f deploy/Dockerfile -t telpher .
ARG GO_IMAGE=golang:1.26-bookworm
# The command needs glibc, which scratch and Alpine lack.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${GO_IMAGE} AS build
WORKDIR /src
COPY . .
ENV CGO_ENABLED=0
RUN go build -buildvcs=false -trimpath -ldflags='-s -w' -o /out/telpher ./cmd/telpher && mkdir /out/empty
RUN sh scripts/licenses ./cmd/telpher >/out/LICENSES.txt

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/LICENSE /out/LICENSES.txt /usr/share/doc/telpher/
COPY --from=build /out/telpher /usr/local/bin/
# A named volume starts with the owner of the folder that it covers.
COPY --from=build --chown=2000:2000 /out/empty /run/telpher
COPY --from=build --chown=2000:2000 /out/empty /cache
USER 2000:2000
ENV TELPHER_SOCKET=/run/telpher/telpher.sock TELPHER_GROUP=2000
ENTRYPOINT ["/usr/local/bin/telpher"]
CMD ["serve"]
