// Package transfertest is the conformance suite that every path of package transfer passes.
// It uses the public API only, and its peers are further processes of the test binary.
package transfertest

import (
	"fmt"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/transfer"
)

// A Setup is a path, and the agents at its ends.
type Setup struct {
	// Name is unique in the test binary.
	Name string
	// Path is demanded of the endpoints.
	Path transfer.Path
	// Options are those of every agent.
	Options transfer.Options
	Peer    Placement
	// Memory is what most cases use on both sides. Path has to be the best for it.
	Memory Memory
	// Also is memory that takes other code along the path. The cases about lists and lifetimes are repeated with it.
	Also []Memory
	// Carries names the pairs that the path has to move. It may refuse others with ErrNoPath. Nil is all.
	Carries func(local, remote Memory) bool
	// CrossesHosts adds the cases between two network namespaces.
	CrossesHosts bool
	Differences
}

// A Placement says where the target runs.
type Placement int

// The placements, from the farthest.
const (
	OtherProcess Placement = iota
	SameProcess
	SameAgent
)

// Differences are all the ways in which paths may differ. Whatever else the suite checks, every path promises.
type Differences struct {
	// FinishesAlone says whether a put or a get succeeds while the target's process is stopped.
	FinishesAlone Promise
	// HoldsRegions says whether a stopped initiator keeps the target's Region.Close from succeeding.
	HoldsRegions Promise
	// CancelsOthers says that cancelling a request may fail the endpoint's other requests, with ErrUnreachable.
	CancelsOthers bool
}

// A Promise says when something happens.
type Promise int

// The promises.
const (
	Never Promise = iota
	Sometimes
	Always
)

func (p Promise) allows(happened bool) bool { return p == Sometimes || happened == (p == Always) }

func (s Setup) carries(local, remote Memory) bool {
	return s.Carries == nil || s.Carries(local, remote)
}

var setups = map[string]Setup{}

// Main is the TestMain of a package that calls Run with these setups. In a peer's process it runs no tests.
func Main(m *testing.M, all ...Setup) {
	for _, setup := range all {
		setups[setup.Name] = setup
	}
	if os.Getenv(peerVariable) != "" {
		servePeer()
		return
	}
	code := m.Run()
	endSpareProcesses()
	closeDevices()
	if err := goleak.Find(); err != nil && code == 0 {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

type testCase struct {
	name string
	run  func(*rig)
	// nearest is the nearest placement in which the case means something.
	nearest Placement
	// repeated cases run with Setup.Also too.
	repeated bool
}

var cases = []testCase{
	{"every pair of memory kinds", everyPair, SameAgent, false},
	{"the best path is reported", bestPath, SameAgent, false},
	{"a path that is unavailable", unavailablePath, SameAgent, false},
	{"bad arguments change no byte", badArguments, SameAgent, false},
	{"forged keys", forgedKeys, SameAgent, true},
	{"the same address registered again", registeredAgain, SameAgent, false},
	{"lists", lists, SameAgent, true},
	{"long selections, and indices on a device", longSelections, SameAgent, true},
	{"a list across regions and paths", mixedList, SameAgent, false},
	{"a list posted many times at once", listAtOnce, SameAgent, true},
	{"a list across a lost connection", listAfterReconnect, SameAgent, false},
	{"a list outlives no region", listLifetime, SameAgent, false},
	{"100000 scattered descriptors", manyDescriptors, SameAgent, true},
	{"random requests against a model", randomRequests, SameAgent, true},
	{"atomic operations", atomics, SameAgent, true},
	{"atomic operations from everywhere", contendedAtomics, SameAgent, false},
	{"flush", flush, SameAgent, false},
	{"flush waits", flushWaits, OtherProcess, false},
	{"notifications", notifications, SameAgent, false},
	{"notifications follow their data", notificationsFollowData, SameAgent, true},
	{"a target that closes once notified", closesOnceNotified, SameProcess, false},
	{"cancel", cancelOne, SameAgent, false},
	{"first requests that are abandoned", abandonedFirstUse, SameAgent, false},
	{"ends in flight", endsInFlight, SameAgent, true},
	{"churn", churn, SameAgent, false},
	{"a stopped target", stoppedTarget, OtherProcess, false},
	{"a failed put", failedPutsAreFenced, OtherProcess, false},
	{"a silent target", silentTarget, OtherProcess, false},
	{"a killed target", killedTarget, OtherProcess, false},
	{"a stopped initiator", stoppedInitiator, OtherProcess, false},
	{"a target that closes on a stopped initiator", closesOnStoppedInitiator, OtherProcess, false},
	{"a killed initiator", killedInitiator, OtherProcess, false},
	{"a peer that restarts", restartedPeer, SameProcess, false},
	{"a peer that starts late", latePeer, SameProcess, false},
	{"junk at the listener", junk, SameAgent, false},
}

// solitaryCases measure the whole process.
var solitaryCases = []testCase{
	{"nothing leaks", nothingLeaks, SameAgent, false},
	{"idle agents rest", idle, SameAgent, false},
}

// Run runs the suite. The setup has to be one of Main's.
func Run(t *testing.T, setup Setup) { run(t, setup, func() {}) }

// RunInParallel is Run that calls t.Parallel once the cases that need the process to themselves are over.
func RunInParallel(t *testing.T, setup Setup) { run(t, setup, t.Parallel) }

func run(t *testing.T, setup Setup, share func()) {
	if _, known := setups[setup.Name]; !known {
		t.Fatalf("TestMain did not give the setup %q to transfertest.Main", setup.Name)
	}
	setup.Memory.need(t)
	runCases(t, setup, solitaryCases)
	share()
	runCases(t, setup, cases)
	if setup.CrossesHosts {
		t.Run("a cut link", func(t *testing.T) { cutLink(t, setup) })
	}
}

func runCases(t *testing.T, setup Setup, cases []testCase) {
	for _, c := range cases {
		if setup.Peer > c.nearest {
			continue
		}
		t.Run(c.name, func(t *testing.T) { c.run(newRig(t, setup)) })
		for _, memory := range setup.Also {
			if other := setup; c.repeated {
				other.Memory = memory
				t.Run(c.name+" in "+memory.String(), func(t *testing.T) { c.run(newRig(t, other)) })
			}
		}
	}
}
