package api

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// A conversation plays a transcript under wire, whose first lines explain it.
type conversation struct {
	*testing.T
	hostPort string
	sockets  map[string]net.Conn
	kept     map[string][]byte
	closers  map[string]func(context.Context) error
	closing  sync.WaitGroup
}

func TestEarlierInitiatorsAreServed(t *testing.T) {
	transcripts := testutil.Must(filepath.Glob("wire/transfer-*.txt"))(t)
	if len(transcripts) == 0 {
		t.Fatal("there is no transcript")
	}
	for _, transcript := range transcripts {
		t.Run(filepath.Base(transcript), func(t *testing.T) {
			agent := testutil.Must(transfer.NewAgent(transfer.Options{Name: "target", Cleartext: true, Silence: time.Hour}))(t)
			c := newConversation(t, agent)
			for i, line := range strings.Split(string(testutil.Must(os.ReadFile(transcript))(t)), "\n") {
				if words := strings.Fields(line); len(words) > 0 && words[0] != "#" {
					if err := c.play(words[0], words[1], words[2:]); err != nil {
						t.Fatalf("%s:%d: %v", transcript, i+1, err)
					}
				}
			}
			if n := testutil.Must(agent.Receive(t.Context()))(t); n.Sender != "old" || string(n.Data) != "hello" {
				t.Errorf("got the notification %q", n)
			}
		})
	}
}

func newConversation(t *testing.T, agent *transfer.Agent) *conversation {
	region := testutil.Must(agent.Alloc(t.Context(), 4096, transfer.ReadWrite))(t)
	hostPort, sealed, _ := strings.Cut(strings.TrimPrefix(string(testutil.Must(agent.Address().MarshalText())(t)), "telpher://"), "/")
	address, key := testutil.Must(base64.RawURLEncoding.DecodeString(sealed))(t), testutil.Must(region.Key().MarshalBinary())(t)
	c := &conversation{
		T: t, hostPort: hostPort, sockets: map[string]net.Conn{},
		kept:    map[string][]byte{"secret": address[33:65], "incarnation": key[1:17], "region": key[17:35], "id": key[17:25]},
		closers: map[string]func(context.Context) error{"region": region.Close, "agent": agent.Close},
	}
	t.Cleanup(func() {
		for _, socket := range c.sockets {
			socket.Close()
		}
		c.closing.Wait()
		testutil.Check(t, agent.Close(context.Background()))
	})
	return c
}

func (c *conversation) play(name, verb string, words []string) (err error) {
	switch {
	case verb == ">":
		var message []byte
		for _, word := range words {
			message = append(message, c.bytes(word)...)
		}
		_, err = c.socket(name).Write(message)
	case verb == "<" && c.kept[name] != nil:
		err = c.read(bytes.NewReader(c.kept[name]), words)
	case verb == "<":
		err = c.read(c.socket(name), words)
	case words[0] == "cleartext":
		c.sockets[name] = c.sockets[name].(*tls.Conn).NetConn()
	default:
		c.closing.Wait()
		c.closing.Go(func() {
			if err := c.closers[name](context.Background()); err != nil {
				c.Error(err)
			}
		})
	}
	return err
}

func (c *conversation) socket(name string) net.Conn {
	if c.sockets[name] == nil {
		if name == "desk" {
			c.sockets[name] = testutil.Must(net.Dial("unixpacket", fmt.Sprintf("@telpher-%x", c.kept["deskname"])))(c)
		} else {
			// This is the test's own agent, whose certificate no authority has signed.
			c.sockets[name] = testutil.Must(tls.Dial("tcp", c.hostPort, &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13}))(c)
		}
		testutil.Check(c, c.sockets[name].SetDeadline(time.Now().Add(30*time.Second)))
	}
	return c.sockets[name]
}

func (c *conversation) bytes(word string) []byte {
	switch word[0] {
	case '\'':
		return []byte(word[1:])
	case '$':
		return c.kept[word[1:]]
	}
	return testutil.Must(hex.DecodeString(word))(c)
}

func (c *conversation) read(from io.Reader, words []string) error {
	for _, word := range words {
		name, length, keep := strings.Cut(word, ":")
		size, err := strconv.Atoi(length)
		if !keep {
			size = len(c.bytes(word))
		} else if err != nil {
			size = int(binary.LittleEndian.Uint16(c.kept[length]))
		}
		got := make([]byte, size)
		if _, err := io.ReadFull(from, got); err != nil {
			return fmt.Errorf("reading %s: %w", word, err)
		}
		if keep {
			c.kept[name] = got
		} else if !bytes.Equal(got, c.bytes(word)) {
			return fmt.Errorf("got %x, want %s", got, word)
		}
	}
	return nil
}

func TestTheCUDAParcelIsAsDocumented(t *testing.T) {
	parcel := gpu.IPC{Handle: [64]byte{0: 1, 63: 2}, Offset: 0x0403, GPU: [16]byte([]byte("0000:1b:00.0\x00\x00\x00\x00"))}
	testutil.Pinned(t, "wire/cuda-ipc.txt", []string{fmt.Sprintf("parcel %x", testutil.Must(binary.Append(nil, binary.LittleEndian, parcel))(t))})
}
