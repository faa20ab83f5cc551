package chart

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"
)

type schema struct {
	Ref                  string            `json:"$ref"`
	Properties           map[string]schema `json:"properties"`
	AdditionalProperties any               `json:"additionalProperties"`
}

// leaves maps the dotted name of each value in the schema to whether it is only NVIDIA's.
func (s schema) leaves(t *testing.T, prefix string, into map[string]bool) {
	t.Helper()
	if s.AdditionalProperties != false {
		t.Errorf("the schema lets unknown names through under %q", prefix)
	}
	for name, property := range s.Properties {
		if property.Properties != nil {
			property.leaves(t, prefix+name+".", into)
		} else if prefix+name != "global" {
			into[prefix+name] = property.Ref == "#/definitions/nvidiaOnly"
		}
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// Helm checks values.yaml against the schema, so a value that is in values.yaml is also in these.
func TestValuesPageListsEveryValueWithItsDefault(t *testing.T) {
	t.Parallel()
	var root schema
	var defaults map[string]any
	if err := yaml.Unmarshal(read(t, chartDir+"/values.schema.json"), &root); err != nil {
		t.Fatal(err)
	}
	if err := yaml.Unmarshal(read(t, chartDir+"/values.yaml"), &defaults); err != nil {
		t.Fatal(err)
	}
	nvidiaOnly := map[string]bool{}
	root.leaves(t, "", nvidiaOnly)

	rows := map[string]string{}
	page := string(read(t, "../../docs/helm-values.md"))
	for _, row := range regexp.MustCompile("(?m)^\\| `(.+?)` \\| (.+?) \\|").FindAllStringSubmatch(page, -1) {
		rows[row[1]] = row[2]
	}
	if diff := cmp.Diff(slices.Sorted(maps.Keys(nvidiaOnly)), slices.Sorted(maps.Keys(rows))); diff != "" {
		t.Fatalf("values (-schema +page):\n%s", diff)
	}

	for name, cell := range rows {
		want, found, err := unstructured.NestedFieldNoCopy(defaults, strings.Split(name, ".")...)
		if err != nil || found == nvidiaOnly[name] {
			t.Errorf("%s: in values.yaml: %t (%v); only NVIDIA's: %t", name, found, err, nvidiaOnly[name])
		}
		if !found || cell == "see `values.yaml`" {
			continue
		}
		var got any
		if err := yaml.Unmarshal([]byte(strings.Trim(cell, "`")), &got); err != nil || !cmp.Equal(want, got) {
			t.Errorf("%s: the page gives the default as %s, and values.yaml as %v", name, cell, want)
		}
	}
}
