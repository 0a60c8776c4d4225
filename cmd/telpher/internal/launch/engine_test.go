package launch

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func connect(line string) (string, error) {
	engine, err := Recognize(strings.Fields(line))
	if err != nil {
		return "", err
	}
	command, err := engine.Connect(strings.Fields(line), "/run/$x.sock")
	return strings.Join(command, " "), err
}

func TestCommandsOfVLLM(t *testing.T) {
	config := func(extra, role string) string {
		return ` --kv-transfer-config {"kv_connector":"TelpherConnector","kv_connector_extra_config":{` + extra +
			`"server":"file:///run/%24x.sock"},"kv_connector_module_path":"telpher.vllm","kv_load_failure_policy":"recompute","kv_role":"` + role + `"}`
	}
	for _, line := range []string{"vllm serve m -tp 2", "/opt/venv/bin/vllm serve sglang", "numactl -N 0 python3 -m vllm.entrypoints.openai.api_server --model=m"} {
		testutil.Equal(t, line, testutil.Must(connect(line))(t), line+config("", "kv_both"))
	}
	for _, flags := range []string{
		`--kv-transfer-config {"kv_role":"kv_producer","kv_connector_extra_config":{"chunk_tokens":9007199254740993}}`,
		`--kv_transfer_config={"kv_connector":"TelpherConnector","kv_role":"kv_producer"} --kv-transfer-config.kv_connector_extra_config.chunk_tokens 9007199254740993`,
		`--kv-transfer.kv_role=kv_producer --kv-transfer-config.kv_connector_extra_config={"chunk_tokens":9007199254740993}`,
	} {
		testutil.Equal(t, flags, testutil.Must(connect("vllm serve m "+flags+" --port 1"))(t), "vllm serve m --port 1"+config(`"chunk_tokens":9007199254740993,`, "kv_producer"))
	}
}

func TestCommandsOfSGLang(t *testing.T) {
	const flags = ` --enable-unified-cache-external-linker --unified-cache-external-linker-backend dynamic --unified-cache-external-linker-config ` +
		`{"linker":"TelpherLinker","linker_extra_config":{"server":"file:///run/%24x.sock"},"linker_module_path":"telpher.sglang"}`
	for _, line := range []string{"python3 -m sglang.launch_server --model-path vllm", "sglang serve --model-path m"} {
		testutil.Equal(t, line, testutil.Must(connect(line))(t), line+flags)
	}
	own := `sglang serve --unified-cache-external-linker-backend=dynamic --unified-cache-external-linker-config {"linker_extra_config":{"chunk_tokens":64}}`
	testutil.Equal(t, own, testutil.Must(connect(own))(t), "sglang serve"+strings.Replace(flags, `{"server"`, `{"chunk_tokens":64,"server"`, 1))
}

func TestCommandsThatCannotBeConnected(t *testing.T) {
	file := filepath.Join(t.TempDir(), "vllm.yaml")
	testutil.Check(t, os.WriteFile(file, []byte("port: 1\r\nkv_transfer_config:\r\n  kv_role: kv_both\r\n"), 0o600))
	for line, words := range map[string]string{
		"sglang serve --unified-cache-external-linker-backend mori": "another cache",
		"./start.sh vllm.yaml":                                                 "vllm serve MODEL",
		"vllm serve m --kv-transfer-config":                                    "lacks its value",
		"vllm serve m --kv-transfer-config {kv_role:1}":                        "no JSON object",
		"vllm serve m --kv-transfer-config.kv_connector NixlConnector":         "names the connector NixlConnector",
		"vllm serve m --kv-transfer-config.kv_connector_extra_config.ram 1GiB": "as --ram",
		"vllm serve m --config " + file:                                        "vllm.yaml sets kv-transfer-config",
	} {
		testutil.WantFailure(t, testutil.ErrOf(connect(line)), words)
	}
}
