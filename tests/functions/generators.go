// Draws from Go's runtime on old and new threads, and from generators that the program seeded.
package main

import (
	old "math/rand"
	"math/rand/v2"
	"runtime"

	"github.com/aws/aws-lambda-go/lambda"
)

var (
	global rand.ChaCha8
	onHeap = rand.NewChaCha8([32]byte{1})
)

func draw() (map[string][]uint64, error) {
	const threads = 16
	drawn := []uint64{old.Uint64()}
	draws := make(chan uint64)
	for range threads {
		go func() {
			runtime.LockOSThread()
			draws <- rand.Uint64()
			select {}
		}()
	}
	for range threads {
		drawn = append(drawn, <-draws)
	}
	return map[string][]uint64{"runtime": drawn, "seeded": {global.Uint64(), onHeap.Uint64()}}, nil
}

func main() {
	global.Seed([32]byte{1})
	rand.Uint64()
	lambda.Start(draw)
}
