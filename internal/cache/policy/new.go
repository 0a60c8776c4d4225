package policy

import (
	"fmt"
	"strings"
)

// Names lists the policies that New knows, the default first.
func Names() []string { return []string{"adaptive", "lru"} }

// New returns an empty policy by name. The empty name is the default.
func New(name string) (Policy, error) {
	switch name {
	case "", "adaptive":
		return newAdaptive(), nil
	case "lru":
		return new(Rings).New(), nil
	}
	return nil, fmt.Errorf("unknown eviction policy %q: choose one of %s", name, strings.Join(Names(), ", "))
}
