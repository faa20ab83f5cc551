package api_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/gpuward/gpuward/pkg/api"
)

func TestDecodeConfigNamesTheFieldAndWhatIsAllowed(t *testing.T) {
	var cases []struct {
		Name, Path, Says string
		Level            int
		Parameters       json.RawMessage
	}
	table, err := os.ReadFile("testdata/configs.yaml")
	if err == nil {
		err = yaml.UnmarshalStrict(table, &cases)
	}
	if err != nil || len(cases) == 0 {
		t.Fatalf("read %d cases: %v", len(cases), err)
	}
	for _, c := range cases {
		t.Run(c.Name, func(t *testing.T) {
			config, err := api.DecodeConfig(c.Parameters)
			if c.Path == "" {
				if level := config.Interval().Level(); err != nil || level != c.Level {
					t.Errorf("got time slice %d and error %v, want time slice %d", level, err, c.Level)
				}
			} else if err == nil || !strings.HasPrefix(err.Error(), c.Path+": ") || !strings.Contains(err.Error(), c.Says) {
				t.Errorf("got error %v, want one about %s that says %q", err, c.Path, c.Says)
			}
		})
	}
}
