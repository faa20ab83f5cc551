package api

import (
	"encoding/json"
	"errors"
	"fmt"

	strictjson "sigs.k8s.io/json"
)

// ConfigAPIVersion is the apiVersion of the opaque parameters in a claim or a DeviceClass.
const ConfigAPIVersion = "resource.nvidia.com/v1beta1"

// Kinds of opaque parameters.
const (
	KindGPUConfig       = "GpuConfig"
	KindMIGDeviceConfig = "MigDeviceConfig"
)

// CheckConfig returns an error unless gpuward can do all that the opaque parameters ask.
func CheckConfig(parameters []byte) error {
	var config struct {
		APIVersion string           `json:"apiVersion"`
		Kind       string           `json:"kind"`
		Sharing    *json.RawMessage `json:"sharing"`
	}
	unknown, err := strictjson.UnmarshalStrict(parameters, &config)
	switch {
	case err != nil:
		return err
	case config.APIVersion != ConfigAPIVersion:
		return fmt.Errorf("apiVersion is %q, and must be %s", config.APIVersion, ConfigAPIVersion)
	case config.Kind != KindGPUConfig && config.Kind != KindMIGDeviceConfig:
		return fmt.Errorf("kind is %q, and must be %s or %s", config.Kind, KindGPUConfig, KindMIGDeviceConfig)
	case config.Sharing != nil:
		return errors.New("sharing: time-slicing and MPS are not supported")
	}
	return errors.Join(unknown...)
}
