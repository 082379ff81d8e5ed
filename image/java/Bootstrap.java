package quickmatch;

import com.amazonaws.services.lambda.crac.Context;
import com.amazonaws.services.lambda.crac.Core;
import com.amazonaws.services.lambda.crac.Resource;
import com.amazonaws.services.lambda.runtime.api.client.AWSLambda;
import java.lang.reflect.Field;
import java.security.SecureRandom;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.atomic.AtomicLong;

/** Runs the stock Lambda client, with a first after-restore hook that reseeds Java's generators. */
public final class Bootstrap implements Resource {
    /** The client holds its hooks weakly. */
    private static Bootstrap hook;

    private final SecureRandom kernel = new SecureRandom();
    private final List<Object> devices = statics(
            "sun.security.provider.NativePRNG.INSTANCE",
            "sun.security.provider.NativePRNG$Blocking.INSTANCE",
            "sun.security.provider.NativePRNG$NonBlocking.INSTANCE");
    private final List<Object> generators = statics(
            "java.lang.Math$RandomNumberGeneratorHolder.randomNumberGenerator",
            "java.lang.StrictMath$RandomNumberGeneratorHolder.randomNumberGenerator");
    private final List<Object> seeders = statics(
            "java.util.Random.seedUniquifier",
            "java.util.SplittableRandom.defaultGen",
            "java.util.concurrent.ThreadLocalRandom.seeder");
    private final Field readAhead = field("sun.security.provider.NativePRNG$RandomIO.buffered");
    private final Field shuffler = field("java.util.Collections.r");
    private final Field threadSeed = field("java.lang.Thread.threadLocalRandomSeed");
    private Thread[] threads;

    private Bootstrap() throws ReflectiveOperationException {}

    public static void main(String[] arguments) throws ReflectiveOperationException {
        hook = new Bootstrap();
        Core.getGlobalContext().register(hook);
        AWSLambda.main(new String[] {System.getenv("_HANDLER")});
    }

    @Override
    public void beforeCheckpoint(Context<? extends Resource> context) throws Exception {
        threads = Thread.getAllStackTraces().keySet().toArray(new Thread[0]);
        // A rehearsal, so that no clone has to load the classes that it needs.
        afterRestore(context);
    }

    @Override
    public void afterRestore(Context<? extends Resource> context) throws Exception {
        // SecureRandom reads the kernel's bytes ahead.
        for (Object device : devices) readAhead.setInt(device, 0);
        for (Object generator : generators) ((Random) generator).setSeed(kernel.nextLong());
        // Odd, because one of them is only ever multiplied.
        for (Object seeder : seeders) ((AtomicLong) seeder).set(kernel.nextLong() | 1);
        for (Thread thread : threads) threadSeed.setLong(thread, kernel.nextLong());
        shuffler.set(null, null);
    }

    private static List<Object> statics(String... names) throws ReflectiveOperationException {
        List<Object> values = new ArrayList<>();
        for (String name : names) values.add(field(name).get(null));
        return values;
    }

    private static Field field(String name) throws ReflectiveOperationException {
        int dot = name.lastIndexOf('.');
        Field field = Class.forName(name.substring(0, dot)).getDeclaredField(name.substring(dot + 1));
        field.setAccessible(true);
        return field;
    }
}
