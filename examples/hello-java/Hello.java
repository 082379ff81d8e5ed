// To deploy it:
//
//   javac -d build Hello.java
//   quickmatch deploy build --name hello-java --runtime java17 --handler Hello::greet --memory 512

import java.security.SecureRandom;
import java.util.Map;
import java.util.Random;
import java.util.UUID;
import java.util.concurrent.ThreadLocalRandom;

public class Hello {
    private final SecureRandom secure = new SecureRandom();
    private final Map<String, Object> atInit = draw();
    private int calls;

    public Map<String, Object> greet(Map<String, String> event) {
        String message = "Hello, " + event.get("name") + "!";
        return Map.of("message", message, "calls", ++calls, "init", atInit, "drawn", draw());
    }

    /** Every clone draws its own values from these. */
    private Map<String, Object> draw() {
        return Map.of(
                "secure", secure.nextLong(),
                "uuid", UUID.randomUUID().toString(),
                "math", Math.random(),
                "new", new Random().nextLong(),
                "thread", ThreadLocalRandom.current().nextLong());
    }
}
