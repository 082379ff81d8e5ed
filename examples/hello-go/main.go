// A function on the stock aws-lambda-go. To deploy it:
//
//	CGO_ENABLED=0 go build -o build/bootstrap && quickmatch deploy build --name hello-go
package main

import (
	cryptorand "crypto/rand"
	"math/rand/v2"

	"github.com/aws/aws-lambda-go/lambda"
)

type event struct {
	Name string `json:"name"`
}

type draws struct {
	// From the kernel, so different in each clone.
	Crypto string `json:"crypto"`
	// From a generator that was seeded after the clone was made, so different too.
	Math uint64 `json:"math"`
	// From Go's runtime, which cannot be reseeded: clones repeat each other.
	Global uint64 `json:"global"`
}

type reply struct {
	Message string `json:"message"`
	Calls   int    `json:"calls"`
	Init    draws  `json:"init"`
	Drawn   draws  `json:"drawn"`
}

var (
	atInit = draw()
	calls  int
)

func draw() draws {
	var seed [32]byte
	cryptorand.Read(seed[:])
	generator := rand.New(rand.NewChaCha8(seed))
	return draws{Crypto: cryptorand.Text(), Math: generator.Uint64(), Global: rand.Uint64()}
}

func greet(request event) (reply, error) {
	calls++
	return reply{"Hello, " + request.Name + "!", calls, atInit, draw()}, nil
}

func main() {
	lambda.Start(greet)
}
