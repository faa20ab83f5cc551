package state

import (
	"slices"

	"github.com/gpuward/gpuward/internal/gpu"
)

// partitions returns the devices of a GPU in MIG mode, without their condition.
//
// An instance that gpuward did not create is static. With dynamic MIG, so that the scheduler may
// choose, each placement that no static instance is in the way of is a device too.
func partitions(slot Slot, dynamic bool, created map[string]string) []Device {
	card := slot.Card
	var devices []Device
	ours := map[string]gpu.Instance{}
	for i, instance := range card.Instances {
		name := instance.Name(slot.Name)
		if uuid, found := created[name]; dynamic && found && (uuid == "" || uuid == instance.UUID) {
			ours[name] = instance
		} else {
			devices = append(devices, Device{Name: name, Address: slot.Address, UUID: instance.UUID, GPU: card, Instance: &card.Instances[i]})
		}
	}
	if !dynamic {
		return devices
	}

	var taken []gpu.Scope
	for _, d := range devices {
		taken = append(taken, d.Scope())
	}
	for _, bare := range card.Bare {
		if _, ours := created[bare.Name(slot.Name)]; !ours {
			taken = append(taken, bare.Scope)
		}
	}
	for _, placement := range card.Placements {
		if slices.ContainsFunc(taken, placement.Scope.Overlaps) {
			continue
		}
		d := Device{Name: placement.Name(slot.Name), Address: slot.Address, UUID: card.UUID, GPU: card, Instance: &placement, Dynamic: true}
		if instance, exists := ours[d.Name]; exists {
			d.UUID, placement.UUID, placement.Scope = instance.UUID, instance.UUID, instance.Scope
		}
		devices = append(devices, d)
	}
	return devices
}
