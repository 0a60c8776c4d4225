package launch

import "strings"

// connectVLLM completes the user's own --kv-transfer-config, which may give a role or the connector's settings.
func connectVLLM(command []string, socket string) ([]string, error) {
	const transferFlag = "--kv-transfer-config"
	command, config, err := takeObject(command, transferFlag, func(name string) bool {
		return strings.HasPrefix(name, "--kv-t") && strings.HasPrefix(transferFlag, name)
	})
	if err != nil {
		return nil, err
	}
	for name, value := range map[string]string{"kv_role": "kv_both", "kv_load_failure_policy": "recompute"} {
		if config[name] == nil {
			config[name] = value
		}
	}
	return config.complete(command, transferFlag, "kv_connector", "TelpherConnector", "telpher.vllm", socket)
}
