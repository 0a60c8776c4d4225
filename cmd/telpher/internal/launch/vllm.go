package launch

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"github.com/telpher-io/telpher/internal/userpath"
)

const transferFlag = "--kv-transfer-config"

// connectVLLM completes the user's own --kv-transfer-config, which may give a role or the connector's settings.
func connectVLLM(command []string, socket string) ([]string, error) {
	if err := checkConfigFile(command, transferFlag[2:]); err != nil {
		return nil, err
	}
	command, given, err := takeFlags(command, func(name string) bool {
		name, _, _ = strings.Cut(name, ".")
		return strings.HasPrefix(name, "--kv-t") && strings.HasPrefix(transferFlag, name)
	})
	config := object{}
	for i := 0; i < len(given) && err == nil; i++ {
		err = config.add(given[i])
	}
	if err != nil {
		return nil, err
	}
	if name, has := config["kv_connector"]; has && name != "TelpherConnector" {
		return nil, fmt.Errorf("%s names the connector %v: leave that out, or use `telpher serve` and write the whole setting", transferFlag, name)
	}
	if err := config.child("kv_connector_extra_config").connect(socket); err != nil {
		return nil, fmt.Errorf("%s: %w", transferFlag, err)
	}
	for name, value := range map[string]string{
		"kv_connector": "TelpherConnector", "kv_connector_module_path": "telpher.vllm", "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
	} {
		if config[name] == nil {
			config[name] = value
		}
	}
	text, err := json.Marshal(config)
	return append(command, transferFlag, string(text)), err
}

// An object is one of JSON's.
type object map[string]any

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

// connect sets a connector's server, and refuses the settings with which it would start its own.
func (o object) connect(socket string) error {
	for _, name := range []string{"server", "dir", "ram", "capacity", "threads", "s3"} {
		if _, has := o[name]; has {
			return fmt.Errorf("give %q to `telpher run` as --%[1]s, before the --", name)
		}
	}
	// As a URL, no character of the path can be taken for a mistake.
	o["server"] = userpath.URL(socket)
	return nil
}
