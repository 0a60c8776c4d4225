// Command telpher runs, sizes, inspects and measures Telpher's KV cache.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/bench/offload"
	"github.com/telpher-io/telpher/bench/transferbench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/release"
)

const version = release.Version

// Exit statuses, beside 0.
const (
	exitFailed = 1
	exitUsage  = 2
)

type commandLine struct {
	JSON    bool             `help:"Print the report as one JSON document."`
	Version kong.VersionFlag `help:"Print the release's number."`

	Run    runCommand    `cmd:"" help:"Run an engine with a cache behind it: telpher run --dir DIR -- vllm serve MODEL."`
	Doctor doctorCommand `cmd:"" help:"Check this host for the flags of serve, and give a remedy for each fault."`
	Ensure ensureCommand `cmd:"" hidden:"" help:"Start a server for a connector, unless one runs."`

	Devices  devicesCommand  `cmd:"" help:"List the devices that Telpher can use."`
	Replay   replayCommand   `cmd:"" help:"Drive real bytes through the cache for each request of a trace, and check them."`
	Plan     planCommand     `cmd:"" help:"Count the hits that caches of several sizes would get on a trace."`
	Serve    serveCommand    `cmd:"" help:"Run one cache for all processes of this host."`
	Status   statusCommand   `cmd:"" help:"Show a running cache's tiers, models and tenants."`
	Forget   forgetCommand   `cmd:"" help:"Erase a tenant, a model or everything from a running cache, in all its tiers."`
	Pin      pinCommand      `cmd:"" help:"Keep chunks on this host for a time, across restarts."`
	Prefetch prefetchCommand `cmd:"" help:"Bring chunks into a running cache's RAM, from any tier."`
	Store    storeCommand    `cmd:"" help:"Inspect, verify and prune a cache's directory."`
	Bench    benchCommand    `cmd:"" help:"Measure Telpher beside this machine's limits."`
}

func main() { os.Exit(run(os.Args[1:])) }

func newParser(line *commandLine) *kong.Kong {
	return kong.Must(line, kong.Name("telpher"), kong.Vars{"version": "telpher " + version},
		kong.Description("Telpher keeps an LLM server's KV cache off the GPU, and brings it back fast."),
		kong.Vars{"sections": offload.SectionNames(), "workloads": offload.WorkloadNames()},
		kong.Vars{"paths": transferbench.PathNames(), "memories": transferbench.MemoryNames},
		readWith(readDuration), readWith(readDate),
		kong.PostBuild(readStrictly), kong.PostBuild(relaxSocket), kong.ConfigureHelp(kong.HelpOptions{Compact: true}))
}

func run(args []string) int {
	var line commandLine
	command, err := newParser(&line).Parse(args)
	if err != nil {
		advice := `Run "telpher --help" for usage.`
		if len(args) > 0 && args[0] == "run" && !slices.Contains(args, "--") {
			advice = "Put -- before the engine's command, and only Telpher's flags before that."
		}
		fmt.Fprintf(os.Stderr, "telpher: %v\n%s\n", err, advice)
		return exitUsage
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// The first signal asks for a clean end, and a second one ends the process.
	context.AfterFunc(ctx, stop)
	if err = execute(ctx, command, &output{json: line.JSON, stdout: os.Stdout}); err == nil {
		return 0
	} else if status, silent := errors.AsType[exitStatus](err); silent {
		return int(status)
	}
	fmt.Fprintf(os.Stderr, "telpher: %v\n", err)
	if errors.As(err, new(usageError)) || errors.Is(err, device.ErrInvalid) {
		return exitUsage
	}
	return exitFailed
}

func execute(ctx context.Context, command *kong.Context, out *output) error {
	command.BindTo(ctx, (*context.Context)(nil))
	return command.Run(out)
}

// A usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }
