package transfer_test

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/transfertest"
)

// Where an address's token has its fields.
const addressFingerprint, addressSecret = 1, 33

func tokenOf(t testing.TB, address transfer.Address) []byte {
	text := string(testutil.Must(address.MarshalText())(t))
	return testutil.Must(base64.RawURLEncoding.DecodeString(strings.TrimPrefix(text, address.String()+"/")))(t)
}

// resealed changes one byte of a key or a token, and mends the checksum.
func resealed(sealed []byte, at int) []byte {
	body := bytes.Clone(sealed[:len(sealed)-crc32.Size])
	body[at]++
	return binary.LittleEndian.AppendUint32(body, crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
}

func withWrong(t testing.TB, address transfer.Address, field int) transfer.Address {
	token := base64.RawURLEncoding.EncodeToString(resealed(tokenOf(t, address), field))
	return testutil.Must(transfer.ParseAddress(address.String() + "/" + token))(t)
}

func TestAnAgentListensOnLoopbackByDefault(t *testing.T) {
	address := netip.MustParseAddrPort(transfertest.HostPort(newAgent(t, transfer.Options{}).Address()))
	if !address.Addr().IsLoopback() {
		t.Errorf("it advertises %s", address)
	}
	// The kernel's own list says what is bound: 127.0.0.1 in the machine's byte order, no peer, listening.
	sockets := string(testutil.Must(os.ReadFile("/proc/net/tcp"))(t))
	if want := fmt.Sprintf("0100007F:%04X 00000000:0000 0A", address.Port()); !strings.Contains(sockets, want) {
		t.Errorf("no socket listens on %s alone", address)
	}
}

func TestAWrongSecretOrFingerprintIsRefused(t *testing.T) {
	for _, cleartext := range []bool{false, true} {
		opts := transfer.Options{Cleartext: cleartext}
		agent, address := newAgent(t, opts), newAgent(t, opts).Address()
		for field, want := range map[int]error{addressSecret: transfer.ErrDenied, addressFingerprint: transfer.ErrStale} {
			testutil.WantOneOf(t, testutil.ErrOf(agent.Connect(t.Context(), withWrong(t, address, field), transfer.EndpointOptions{})), want)
		}
		connect(t, agent, address, "")
	}
}

func TestAChosenSecretDecidesTheAddress(t *testing.T) {
	secret := rand.Text()
	target := newAgent(t, transfer.Options{Secret: secret})
	hostPort := transfertest.HostPort(target.Address())
	if address := testutil.Must(transfer.AddressFor(hostPort, secret))(t); address != target.Address() {
		t.Error("AddressFor differs from the agent's own address")
	}
	other := testutil.Must(transfer.AddressFor(hostPort, secret+"x"))(t)
	testutil.WantOneOf(t, testutil.ErrOf(target.Connect(t.Context(), other, transfer.EndpointOptions{})), transfer.ErrStale)
	testutil.WantOneOf(t, testutil.ErrOf(transfer.AddressFor(hostPort, "short")), transfer.ErrInvalid)
}

func TestDataIsInClearOnlyIfBothChooseIt(t *testing.T) {
	for _, c := range []struct{ initiator, target bool }{{false, false}, {true, false}, {false, true}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			ctx := t.Context()
			initiator, target := newAgent(t, transfer.Options{Cleartext: c.initiator}), newAgent(t, transfer.Options{Cleartext: c.target})
			relay := transfertest.NewRelay(t, target.Address())
			endpoint := connect(t, initiator, relay.Address, transfer.TCP)
			sent, fetched, note := []byte(rand.Text()), []byte(rand.Text()), []byte(rand.Text())
			local, remote := register(t, initiator, bytes.Clone(sent)), register(t, target, bytes.Clone(sent))
			testutil.Check(t, endpoint.Put(ctx, local, remote, transfer.PostOptions{Notify: note}).Wait(ctx))
			testutil.Check(t, endpoint.Get(ctx, local, register(t, target, fetched), transfer.PostOptions{}).Wait(ctx))
			if want := c.initiator && c.target; relay.Saw(sent) != want || relay.Saw(fetched) != want {
				t.Errorf("in clear: put %v, get %v, want %v", relay.Saw(sent), relay.Saw(fetched), want)
			}
			if relay.Saw(note) || relay.Saw(tokenOf(t, relay.Address)[addressSecret:][:32]) {
				t.Error("a notification or the secret crossed in clear")
			}
		})
	}
}

func TestAnAgentThatChecksGetsTakesNoneUncheckedInClear(t *testing.T) {
	for _, c := range []struct{ initiator, target bool }{{true, false}, {false, true}, {true, true}} {
		initiator := newAgent(t, transfer.Options{Cleartext: true, CheckGets: c.initiator})
		target := newAgent(t, transfer.Options{Cleartext: true, CheckGets: c.target})
		relay, data := transfertest.NewRelay(t, target.Address()), []byte(rand.Text())
		local, remote := register(t, initiator, make([]byte, len(data))), register(t, target, data)
		testutil.Check(t, connect(t, initiator, relay.Address, transfer.TCP).Get(t.Context(), local, remote, transfer.PostOptions{}).Wait(t.Context()))
		testutil.Equal(t, fmt.Sprintf("in clear with %+v", c), relay.Saw(data), c.initiator && c.target)
	}
}

func TestTheSecretIsNeverShown(t *testing.T) {
	ctx, chosen := t.Context(), rand.Text()
	out := testutil.Must(os.Create(filepath.Join(t.TempDir(), "shown")))(t)
	defer out.Close()
	debug := &slog.HandlerOptions{Level: slog.LevelDebug}
	log := slog.New(slog.NewMultiHandler(slog.NewTextHandler(out, debug), slog.NewJSONHandler(out, debug)))
	agent := newAgent(t, transfer.Options{Secret: chosen, Logger: log})
	address := agent.Address()
	text, token := string(testutil.Must(address.MarshalText())(t)), tokenOf(t, address)
	endpoint := connect(t, agent, address, transfer.TCP)
	shown := []any{
		address, &address, []transfer.Address{address}, struct{ Address transfer.Address }{address}, struct{ address transfer.Address }{address},
		testutil.ErrOf(agent.Connect(ctx, withWrong(t, address, addressFingerprint), transfer.EndpointOptions{})),
		testutil.ErrOf(agent.Connect(ctx, withWrong(t, address, addressSecret+31), transfer.EndpointOptions{})),
		testutil.ErrOf(transfer.ParseAddress(text[:len(text)-1])), testutil.ErrOf(transfer.ParseAddress(text + "A")), testutil.ErrOf(transfer.ParseAddress(text[1:])),
		testutil.ErrOf(transfer.ParseAddress(strings.Replace(text, ".", " ", 1))), testutil.ErrOf(transfer.ParseKey(text)),
		testutil.ErrOf(transfer.NewAgent(transfer.Options{Listen: text})), testutil.ErrOf(transfer.NewAgent(transfer.Options{Advertise: text})),
		endpoint.Put(ctx, transfer.Span{}, transfer.Span{}, transfer.PostOptions{}).Wait(ctx),
	}
	testutil.Check(t, agent.Close(ctx))
	log.Info("an address", "address", address, "pointer", &address)
	for _, value := range shown {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
			fmt.Fprintf(out, verb+"\n", value)
		}
	}
	fmt.Fprintf(out, "%+v %#v %+v %#v\n", agent, agent, endpoint, endpoint)

	output, secret := string(testutil.Must(os.ReadFile(out.Name()))(t)), token[addressSecret:][:8]
	for _, form := range []string{
		chosen, string(secret), hex.EncodeToString(secret), base64.RawURLEncoding.EncodeToString(secret[:6]), strings.Trim(fmt.Sprintf("%d", secret), "[]"),
		strings.Trim(strings.TrimPrefix(fmt.Sprintf("%#v", secret), "[]byte"), "{}"), strings.Trim(fmt.Sprintf("%q", secret[:6]), `"`),
	} {
		if strings.Contains(output, form) {
			t.Errorf("the secret is shown as %q in:\n%s", form, output)
		}
	}
}
