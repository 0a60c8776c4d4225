// Package socket is both ends of the Unix socket between a client and `telpher serve`,
// and the protocol that they speak, which docs/reference/protocols.md describes.
//
// [Dial] gives a client a [Session]. [Listen] and [Serve] put an owner behind the socket.
package socket
