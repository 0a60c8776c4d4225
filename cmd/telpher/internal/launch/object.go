package launch

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"github.com/telpher-io/telpher/internal/userpath"
)

// An object is one of JSON's.
type object map[string]any

// takeObject removes a flag whose value is an object, under any name that it is spelt as.
func takeObject(command []string, flag string, spelt func(name string) bool) ([]string, object, error) {
	if err := checkConfigFile(command, flag[2:]); err != nil {
		return nil, nil, err
	}
	command, given, err := takeFlags(command, func(name string) bool {
		name, _, _ = strings.Cut(name, ".")
		return spelt(name)
	})
	config := object{}
	for i := 0; i < len(given) && err == nil; i++ {
		err = config.add(given[i])
	}
	return command, config, err
}

// add takes a whole object, or one member in vLLM's form --flag.name.name value.
func (o object) add(f flag) error {
	var value any
	decoder := json.NewDecoder(strings.NewReader(f.value))
	decoder.UseNumber()
	if !json.Valid([]byte(f.value)) || decoder.Decode(&value) != nil {
		value = f.value
	}
	if path := strings.Split(f.name, ".")[1:]; len(path) > 0 {
		for _, name := range path[:len(path)-1] {
			o = o.child(name)
		}
		value = map[string]any{path[len(path)-1]: value}
	}
	members, ok := value.(map[string]any)
	if !ok {
		return fmt.Errorf("%s is %q, which is no JSON object", f.name, f.value)
	}
	maps.Copy(o, members)
	return nil
}

// child returns a member that is an object, which it makes if there is none.
func (o object) child(name string) object {
	child, ok := o[name].(map[string]any)
	if !ok {
		child = map[string]any{}
		o[name] = child
	}
	return child
}

// complete adds a connector's class, module and server, and gives the object to the command as a flag. Both engines name those after one key.
func (o object) complete(command []string, flag, key, class, module, socket string) ([]string, error) {
	if name, has := o[key]; has && name != class {
		return nil, fmt.Errorf("%s names the connector %v: leave that out, or use `telpher serve` and write the whole setting", flag, name)
	}
	settings := o.child(key + "_extra_config")
	for _, name := range []string{"server", "dir", "ram", "capacity", "threads", "s3"} {
		if _, has := settings[name]; has {
			return nil, fmt.Errorf("%s: give %q to `telpher run` as --%[2]s, before the --", flag, name)
		}
	}
	o[key], o[key+"_module_path"], settings["server"] = class, module, userpath.URL(socket)
	text, err := json.Marshal(o)
	return append(command, flag, string(text)), err
}
