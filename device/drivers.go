package device

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda"
	"github.com/telpher-io/telpher/internal/gpu/host"
	"github.com/telpher-io/telpher/internal/gpu/opencl"
)

// drivers is ordered best first. The last one always has a device.
var drivers = []gpu.Driver{cuda.Driver, opencl.Driver, host.Driver}

// Unavailable says why a driver offers no device on this machine.
type Unavailable struct {
	Driver, Reason string
}

// List returns this machine's devices, best first, and the drivers that have none.
func List() ([]Info, []Unavailable) {
	var devices, last []Info
	var missing []Unavailable
	for _, d := range drivers {
		found, err := d.List()
		if err != nil {
			missing = append(missing, Unavailable{Driver: d.Name, Reason: err.Error()})
		}
		for ordinal, info := range found {
			if d.IsLastResort(ordinal) {
				last = append(last, Info(info))
			} else {
				devices = append(devices, Info(info))
			}
		}
	}
	return append(devices, last...), missing
}

// best names List's first device, without loading the drivers after its own.
func best() string {
	for _, d := range drivers {
		if found, _ := d.List(); len(found) > 0 && !d.IsLastResort(0) {
			return found[0].Name
		}
	}
	return "host"
}

// Open opens a device by driver and optional number, such as "cuda" or
// "cuda:1". The empty name picks the best device. "host:N" exists for every N.
//
// The best is a CUDA GPU, then an OpenCL GPU, then the host. An OpenCL CPU is used only by name.
// A device that is named and missing gives [ErrUnavailable] and the reason, never another device.
func Open(name string) (*Device, error) {
	if name == "" {
		name = best()
	}
	d, ordinal, err := parseName(name)
	if err != nil {
		return nil, err
	}
	opened, err := gpu.Open(d, ordinal)
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", ErrUnavailable, name, err)
	}
	return (*Device)(opened), nil
}

func parseName(name string) (gpu.Driver, int, error) {
	driverName, number, numbered := strings.Cut(name, ":")
	if !numbered {
		number = "0"
	}
	ordinal, err := strconv.ParseUint(number, 10, 31)
	var known []string
	for _, d := range drivers {
		if d.Name == driverName && err == nil {
			return d, int(ordinal), nil
		}
		known = append(known, d.Name)
	}
	return gpu.Driver{}, 0, gpu.Invalidf("device %q: want %s, with an optional number as in host:1", name, strings.Join(known, " or "))
}
